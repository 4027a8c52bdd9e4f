"""Which of the daemon's variables a job gets. The shell that starts a daemon often holds somebody's keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from elastrain_node_daemon.packages.pip_settings import uv_variables

_USUAL = """
    PATH PYTHONPATH LD_LIBRARY_PATH LANG LANGUAGE LC_* TZ
    CUDA_* CUDNN_* NCCL_* GLOO_SOCKET_IFNAME XLA_FLAGS TF_CPP_* TF_ENABLE_ONEDNN_OPTS
    SSL_CERT_FILE SSL_CERT_DIR REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO
    HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY http_proxy https_proxy all_proxy no_proxy
    PIP_* UV_* HF_ENDPOINT HF_HUB_*
    OTEL_TRACES_EXPORTER OTEL_EXPORTER_*_ENDPOINT OTEL_EXPORTER_*_PROTOCOL
""".split()  # noqa: SIM905
_OF_THE_ACCOUNT = ("HOME", "USER", "LOGNAME", "TMPDIR")
_SOUNDS_SECRET = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|USERNAME|CLIENT_CERT")
_HOLDS_ADDRESSES = re.compile("PROXY|INDEX|LINKS|ENDPOINT|URL|MIRROR", re.IGNORECASE)
_LOGIN_OR_QUERY = re.compile(r"(?:(?<=//)|^)[^\s/]*@|\?\S*")


@dataclass(frozen=True)
class Inheritance:
    variables: Mapping[str, str]
    """The daemon's."""
    patterns: Sequence[str] = ()
    """Names that the admin has added. Their values are passed on whole."""

    def for_jobs(self) -> dict[str, str]:
        return self._chosen(self.variables)

    def for_installs(self) -> dict[str, str]:
        """With pip's settings. An install runs the user's code, so it gets no password either."""
        return self._chosen(self._with_pip_settings())

    def of_the_account(self) -> dict[str, str]:
        """For a job that runs as the daemon's own account, in its home."""
        return {name: self.variables[name] for name in _OF_THE_ACCOUNT if name in self.variables}

    def stripped(self) -> list[str]:
        whole = self._with_pip_settings()
        return sorted(name for name, value in self._chosen(whole).items() if value != whole[name])

    def _with_pip_settings(self) -> dict[str, str]:
        translated = uv_variables(self.variables)
        return {**translated, **self.variables}

    def _chosen(self, variables: Mapping[str, str]) -> dict[str, str]:
        chosen = {}
        for name, value in variables.items():
            if name.startswith("ELASTRAIN_"):
                continue
            if _matches(name, self.patterns):
                chosen[name] = value
            elif _matches(name, _USUAL) and not _SOUNDS_SECRET.search(name):
                # The address stays: without its index, a private name would be looked up in public.
                chosen[name] = _LOGIN_OR_QUERY.sub("", value) if _HOLDS_ADDRESSES.search(name) else value
        return chosen


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
