"""uv reads none of pip's settings, so a mirror that is configured only for pip is handed on.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import configparser
import contextlib
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

# pip's key: uv's variable, and what parts several values there.
_VARIABLES = {
    "index-url": ("UV_DEFAULT_INDEX", None),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", None),
    "client-cert": ("SSL_CLIENT_CERT", None),
    "proxy": ("ALL_PROXY", None),
    "no-index": ("PIP_NO_INDEX", None),  # uv has only a flag, which the installer sets from this
}


def uv_variables(env: Mapping[str, str]) -> dict[str, str]:
    settings = _settings(env)
    if "UV_INDEX_URL" in env:
        settings.pop("index-url", None)
    return {
        variable: separator.join(value.split()) if separator else value.strip()
        for key, (variable, separator) in _VARIABLES.items()
        if (value := settings.get(key))
    }


def _settings(env: Mapping[str, str]) -> dict[str, str]:
    """In pip's order: `[global]`, then `[install]`, then variables."""
    parser = configparser.RawConfigParser(strict=False)
    for path in _files(env):
        with contextlib.suppress(configparser.Error, UnicodeError):
            parser.read(path)
    pairs = [
        pair for name in ("global", "install") if parser.has_section(name) for pair in parser.items(name)
    ]
    pairs += [(name.removeprefix("PIP_"), value) for name, value in env.items() if name.startswith("PIP_")]
    return {key.lower().replace("_", "-"): value for key, value in pairs}


def _files(env: Mapping[str, str]) -> list[Path]:
    """The later ones win."""
    named = env.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return []
    home = Path(env.get("HOME") or os.path.expanduser("~"))
    files = [Path(folder, "pip/pip.conf") for folder in (env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files.append(Path("/etc/pip.conf"))
    if not os.path.exists(named):
        files += [
            home / ".pip/pip.conf",
            Path(env.get("XDG_CONFIG_HOME") or home / ".config", "pip/pip.conf"),
        ]
    return [*files, Path(sys.prefix, "pip.conf"), *([Path(named)] if named else [])]


if __name__ == "__main__":
    # Prints the variables that it is asked for, as words to put before a command.
    chosen = {**uv_variables(os.environ), **os.environ}
    print(*(f"{name}={shlex.quote(chosen[name])}" for name in sys.argv[1:] if name in chosen))
