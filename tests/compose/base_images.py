"""Stand-ins for the images that the Compose file and the Dockerfile name, so that no registry is needed.

Each has the real program, from Debian or conda-forge, and the entry point and account of the image that it
stands for. They are made once, and kept in .tools/containers.
"""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

from tests.support.podman import DEBIAN, TOOLS
from tests.support.tools import require

STAND_INS = Path(__file__).with_name("stand_ins")
_DEBIAN = "localhost/debian"
_PYTHON = "docker.io/library/python:3.12-slim"


def make_base_images(podman):
    """Returns their names. The Python is made again only if it is missing, since all our layers lie on it."""
    if not podman.has(_DEBIAN):
        _make_debian(podman)
    if not podman.has(_PYTHON):
        _make_python(podman, _PYTHON)
    makers = {
        "docker.io/library/nats:2.10-alpine": _make_nats,
        "docker.io/library/postgres:15": _make_postgres,
        "docker.io/jaegertracing/all-in-one:1.62.0": _make_jaeger,
        "docker.io/prom/prometheus:v2.53.0": _make_prometheus,
    }
    recipes = b"".join(path.read_bytes() for path in [Path(__file__), *sorted(STAND_INS.glob("*.*"))])
    for name, make in makers.items():
        mark = f"localhost/made:{hashlib.sha256(name.encode() + recipes).hexdigest()}"
        if not podman.has(mark):
            make(podman, name)
            podman("tag", name, mark)
    return {_PYTHON, *makers}


def _make_debian(podman):
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        os.chmod(folder, 0o755)
        env = {"DEBOOTSTRAP_DIR": str(DEBIAN / "usr/share/debootstrap")}
        podman.run(DEBIAN / "usr/sbin/debootstrap", "--variant=minbase", "bookworm", folder, env=env)
        pack = 'tar -C "$0" --one-file-system --exclude="*.deb" -c . | podman import - "$1"'
        podman.run("sh", "-c", pack, folder, _DEBIAN)


def _make_python(podman, name):
    """pip in it trusts the authorities that this machine does, as it must behind a firm's mirror."""
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        create = [
            require("micromamba"),
            "create",
            "--quiet",
            "--yes",
            "--override-channels",
            "-c",
            "conda-forge",
        ]
        podman.run(
            *create, "--prefix", f"{folder}/python", "--relocate-prefix=/usr/local", "python=3.12", "pip"
        )
        shutil.copy(os.getenv("PIP_CERT", "/etc/ssl/certs/ca-certificates.crt"), f"{folder}/authorities.crt")
        _build(
            podman,
            name,
            folder,
            f"""FROM {_DEBIAN}
            COPY python /usr/local
            COPY authorities.crt /etc/
            ENV PATH=/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8
            ENV PIP_CERT=/etc/authorities.crt""",
        )


def _make_nats(podman, name):
    podman.make_small_image(name, [require("nats-server")], changes=['CMD=["nats-server"]'])


def _make_prometheus(podman, name):
    podman.make_small_image("localhost/prometheus", [require("prometheus")])
    _build(
        podman,
        name,
        STAND_INS,
        """FROM localhost/prometheus
        RUN mkdir /prometheus && chown 65534:65534 /prometheus
        USER 65534:65534
        WORKDIR /prometheus
        ENTRYPOINT ["prometheus"]""",
    )


def _make_postgres(podman, name):
    _build(
        podman,
        name,
        STAND_INS,
        f"""FROM {_DEBIAN}
        RUN mkdir /etc/postgresql-common \
            && echo "create_main_cluster = false" >/etc/postgresql-common/createcluster.conf \
            && apt-get update \
            && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
                -o Dpkg::Options::=--force-confold postgresql-15
        COPY postgres.sh /usr/local/bin/
        ENV PATH=/usr/lib/postgresql/15/bin:/usr/local/bin:/usr/sbin:/usr/bin PGDATA=/var/lib/postgresql/data
        STOPSIGNAL SIGINT
        ENTRYPOINT ["postgres.sh"]
        CMD ["postgres"]""",
    )


def _make_jaeger(podman, name):
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        for path in (require("jaeger-all-in-one"), STAND_INS / "jaeger.py"):
            shutil.copy(path, folder)
        shutil.copy(DEBIAN / "bin/busybox", f"{folder}/wget")
        _build(
            podman,
            name,
            folder,
            f"""FROM {_PYTHON}
            RUN pip install --no-cache-dir opentelemetry-proto
            COPY jaeger-all-in-one jaeger.py wget /usr/local/bin/
            USER 10001
            ENTRYPOINT ["python", "/usr/local/bin/jaeger.py"]""",
        )


def _build(podman, name, context, dockerfile):
    flags = ["--network=host", "--pull-never", "--format=docker", "--layers", f"--tag={name}"]
    podman("build", *flags, "--file=-", context, input=dockerfile.encode())
