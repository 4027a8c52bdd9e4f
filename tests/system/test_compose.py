"""The Compose stack: what its file says, and its own commands run as processes."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest

from elastrain import Client, ElastrainError
from elastrain.base.rpc import tls
from tests.support.cluster import Cluster, log_of, succeeded
from tests.support.collector import Collector
from tests.support.postgres import Postgres
from tests.support.stack import Stack, deploy_with_secrets, read_compose
from tests.support.tools import ROOT, is_listening, require
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

SERVICES = ("job-manager", "gpu-expander", "mem-controller", "planner")
NODES = ("node-1", "node-2")


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    return deploy_with_secrets(tmp_path_factory.mktemp("compose"))


def secrets_of(deploy):
    return dict(line.split("=", 1) for line in (deploy / ".env").read_text().splitlines())


def test_secrets_are_private_and_are_kept_when_a_host_is_added(tmp_path, deploy):
    again = shutil.copytree(deploy, tmp_path / "deploy")
    with (again / ".env").open("a") as env:
        env.write("PUBLISH_ON=192.0.2.10\n")

    subprocess.run([sys.executable, again / "make_secrets.py", "--host", "192.0.2.10"], check=True)

    assert secrets_of(again) == secrets_of(deploy) | {"PUBLISH_ON": "192.0.2.10"}
    assert len(set(secrets_of(deploy).values())) == 6
    assert (again / "secrets/tls/server.pem").read_text() != (deploy / "secrets/tls/server.pem").read_text()
    assert [(again / name).stat().st_mode & 0o077 for name in (".env", "secrets")] == [0, 0]
    assert not (again / "secrets/tls/ca-key.pem").exists()


def test_no_secret_has_a_default(tmp_path, deploy):
    lacking = shutil.copytree(deploy, tmp_path / "deploy")
    for name in (secrets := secrets_of(deploy)):
        (lacking / ".env").write_text("".join(f"{k}={v}\n" for k, v in secrets.items() if k != name))
        with pytest.raises(subprocess.CalledProcessError) as refusal:
            read_compose(lacking)
        assert name in refusal.value.stderr.decode()


def test_the_stack_has_every_part_and_gives_nodes_only_what_they_need(deploy):
    services, secrets = read_compose(deploy), secrets_of(deploy)

    assert set(services) == {*SERVICES, *NODES, "nats", "postgres", "jaeger", "prometheus"}
    published = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in published} == {"127.0.0.1"}
    assert len({port["published"] for port in published}) == len(published)
    for service in services.values():
        assert service["healthcheck"]["test"]
        assert not any(secret in str(service["command"]) for secret in secrets.values())
        assert all(Path(v["source"]).exists() for v in service.get("volumes", []) if v["type"] == "bind")
    for node in map(services.get, NODES):
        assert [name for name, secret in secrets.items() if secret in str(node)] == ["ELASTRAIN_JOIN_TOKEN"]
        assert (node["user"], [volume["type"] for volume in node["volumes"]]) == ("root", ["volume"])
        reached = {name for name, other in services.items() if node["networks"].keys() & other["networks"]}
        assert reached == {*NODES, "job-manager", "jaeger"}


def test_the_override_gives_the_gpus_and_the_hosts_pids_to_one_node(deploy):
    services = read_compose(deploy, "compose.gpu.yaml")

    node = services["node-1"]
    assert "node-2" not in services
    assert (node["pid"], node["deploy"]["resources"]["reservations"]["devices"][0]["driver"]) == (
        "host",
        "nvidia",
    )
    assert "--slots" not in node["command"]
    assert "--isolate-users" in node["command"]


def test_the_dockerfile_copies_only_what_the_build_is_sent():
    copies = re.findall(r"^COPY (.+) \S+$", (ROOT / "deploy/Dockerfile").read_text(), re.M)
    sent = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.M)

    assert sorted(" ".join(copies).split()) == sorted(sent)
    assert all((ROOT / name).exists() for name in sent)


@pytest.fixture
def running(deploy):
    """All but Jaeger, whose place a receiver of OTLP takes."""
    services = read_compose(deploy)
    # Not under pytest's folders, which a job's own account could not enter.
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        os.chmod(folder, 0o711)
        stack, database = Stack(cluster, services), services["postgres"]["environment"]
        postgres = Postgres(database["POSTGRES_USER"], database["POSTGRES_PASSWORD"], stack.port(5432))
        with postgres, Collector(stack.port(4318)) as collector:
            postgres.new_database(database["POSTGRES_DB"])
            stack.start("nats")
            stack.start("job-manager", cluster.program)
            wait_for(
                lambda: is_listening(stack.port(7410)), 120, (cluster.folder / "job-manager.log").read_text
            )
            assert not stack.is_healthy("planner")
            assert not stack.is_healthy("node-1")
            for name in (*SERVICES[1:], *NODES):
                stack.start(name, cluster.program)
            stack.start("prometheus", require("prometheus"))
            cluster.address = f"127.0.0.1:{stack.port(7410)}"
            yield SimpleNamespace(cluster=cluster, stack=stack, spans=collector.spans)


def get(url, token="", authority=None):
    context = ssl.create_default_context(cafile=authority)
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    with opener.open(urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})) as reply:
        return reply.read().decode()


def test_the_stacks_own_commands_run_a_job_over_tls_and_show_it(running, deploy):
    cluster, stack, secrets = running.cluster, running.stack, secrets_of(deploy)
    admin = cluster.client(secrets["ELASTRAIN_ADMIN_TOKEN"])
    wait_for(
        lambda: len(admin.nodes()) == 2 and all(is_listening(stack.port(p)) for p in (7411, 7412, 7413)), 120
    )
    login = {"ELASTRAIN_ADDRESS": cluster.address, "ELASTRAIN_TOKEN": admin.add_user("alice")}
    login["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{stack.port(4318)}"

    flags = ["--workers", "4", "--resize", "restart"]
    job = admin.job(cluster.cli("submit", *flags, "--", "sh", "-c", "id -u; env", env=login).stdout.strip())

    succeeded(job)
    places = {
        event.message.split()[-1].split("/")[0] for event in admin.events(job.id) if "gets" in event.message
    }
    assert places == set(NODES)
    assert int(log_of(job).split()[0]) != 0
    assert not any(tls.secret_of(secret) in log_of(job) for secret in secrets.values())
    for name in stack.services.keys() - {"jaeger"}:
        wait_for(lambda name=name: stack.is_healthy(name), describe=lambda name=name: name)

    # NATS carried the events, and nothing answers in plain text.
    wait_for(lambda: admin.cluster().unpublished_events == 0)
    nats = json.loads(get(f"http://127.0.0.1:{stack.port(8222)}/connz"))["connections"]
    assert len(nats) >= 3
    assert all(connection["tls_version"] for connection in nats)
    with (
        Client(cluster.address, tls.secret_of(login["ELASTRAIN_TOKEN"])) as plain,
        pytest.raises(ElastrainError),
    ):
        plain.whoami()

    # One trace id ties the spans to the log's lines about the job.
    (trace,) = wait_for(lambda: [span.trace_id for span in running.spans if span.service == "client"])
    wait_for(lambda: {"job-manager", "node"} <= {s.service for s in running.spans if s.trace_id == trace})
    lines = (cluster.folder / "job-manager.log").read_text().splitlines()
    ours = [line for line in lines if not re.match(r"[IWE]\d{4} |WARNING: All log", line)]  # not gRPC's own
    about_it = [entry for entry in map(json.loads, ours) if entry.get("job_id") == job.id]
    assert {entry["trace_id"] for entry in about_it} == {trace}
    assert about_it[-1]["message"].endswith("It is now succeeded.")

    # Every metric that an alert names exists, and Prometheus reads them.
    metrics = f"https://127.0.0.1:{stack.port(7414)}/metrics"
    text = get(metrics, secrets["ELASTRAIN_SERVICE_TOKEN"], deploy / "secrets/tls/ca.pem")
    alerts = (deploy / "prometheus/alerts.yml").read_text()
    assert set(re.findall(r"elastrain_\w+", alerts)) <= set(re.findall(r"^elastrain_\w+", text, re.M))
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get(metrics, "", deploy / "secrets/tls/ca.pem")
    prometheus = f"http://127.0.0.1:{stack.port(9090)}/api/v1"
    query = f"{prometheus}/query?query=sum(elastrain_node_online)"
    wait_for(lambda: [each["value"][1] for each in json.loads(get(query))["data"]["result"]] == ["2"], 120)
    assert "NodeLost" in get(f"{prometheus}/rules")

    backup = stack.execute("job-manager", "elastrain", "backup", "-")
    assert (backup.returncode, b"tls/ca-key.pem.sealed" in backup.stdout) == (0, True), backup.stderr
    assert b"PRIVATE KEY" not in backup.stdout
