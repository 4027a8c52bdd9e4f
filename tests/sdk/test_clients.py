"""The TypeScript and Go SDKs, and grpcurl, against a real cluster."""

import base64
import json
import os
import re
import shutil
import subprocess

import pytest

from elastrain_kit.certificates import ensure_certificates
from tests.support.tools import ROOT, lacking, require


def run(*command, code=0, env=None):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=os.environ | (env or {})
    )
    assert result.returncode == code, result.stdout + result.stderr
    return result


def login(cluster, token):
    return {"ELASTRAIN_ADDRESS": cluster.address, "ELASTRAIN_TOKEN": token}


@pytest.fixture(scope="module")
def typescript_example(tmp_path_factory):
    source, folder = ROOT / "sdk/typescript", tmp_path_factory.mktemp("typescript")
    if not (source / "node_modules").is_dir():
        lacking("the TypeScript SDK's packages")
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("node_modules", "dist"), dirs_exist_ok=True)
    (folder / "node_modules").symlink_to(source / "node_modules")
    run(require("npm"), "run", "build", "--prefix", folder)
    return [require("node"), folder / "dist/examples/run.js"]


@pytest.fixture(scope="module")
def go_example(tmp_path_factory):
    program = tmp_path_factory.mktemp("go") / "run"
    run(require("sdk-go"), "build", "-o", program, "elastrain/examples/run")
    return [program]


@pytest.mark.slow
def test_the_typescript_example_uploads_runs_and_follows_a_script(cluster, typescript_example):
    user, token = cluster.new_user()
    files = {
        "count.py": "print(len(open('large').read()), len(open('empty').read()), 'é')",
        "large": "x" * (2 * 1024 * 1024 + 1),
        "empty": "",
    }
    for name, text in files.items():
        (cluster.workdir / name).write_text(text)
    command = [*typescript_example, *(cluster.workdir / name for name in files)]

    assert run(*command, env=login(cluster, token)).stdout == "2097153 0 é\n"
    assert [(job.name, job.state) for job in user.jobs(user=user.whoami().name)] == [
        ("count.py", "succeeded")
    ]
    assert run(*command, env=login(cluster, "wrong"), code=1).stderr.startswith("Unauthenticated: ")


@pytest.mark.slow
def test_the_go_example_runs_and_follows_a_command(cluster, go_example):
    _, token = cluster.new_user()

    assert run(*go_example, "echo", "a  b", env=login(cluster, token)).stdout == "a  b\n"
    assert "exited with code 1" in run(*go_example, "false", env=login(cluster, token), code=1).stderr
    assert "Unauthenticated" in run(*go_example, "true", env=login(cluster, "wrong"), code=1).stderr


@pytest.mark.slow
def test_with_tls_each_client_trusts_the_clusters_authority_and_no_other(
    machine, typescript_example, go_example
):
    for name in ("own", "foreign"):
        ensure_certificates(machine.folder / name, [])
    machine.up("--slots", "1", "--tls-dir", machine.folder / "own")
    own, foreign = (str(machine.folder / name / "ca.pem") for name in ("own", "foreign"))
    token = machine.token("admin")
    secret = token.partition("~")[0]
    (machine.workdir / "hello.py").write_text("print('hello')")

    for command in ([*typescript_example, machine.workdir / "hello.py"], [*go_example, "echo", "hello"]):
        assert run(*command, env=login(machine, token)).stdout == "hello\n"
        assert run(*command, env=login(machine, secret) | {"ELASTRAIN_CA_FILE": own}).stdout == "hello\n"
        refusal = run(*command, env=login(machine, secret) | {"ELASTRAIN_CA_FILE": foreign}, code=1)
        assert "certificate" in refusal.stderr
    flags = ["-cacert", own, "-authority", "elastrain", "-H", f"authorization: Bearer {secret}"]
    cluster = run(require("grpcurl"), *flags, machine.address, "elastrain.v1.ClusterService/GetCluster")
    assert json.loads(cluster.stdout)["user"]["id"] == "admin"


def test_grpcurl_finds_the_api_by_reflection_and_runs_a_job(cluster):
    grpcurl = [require("grpcurl"), "-plaintext", "-H", f"authorization: Bearer {cluster.new_user()[1]}"]

    def call(method, **request):
        return run(*grpcurl, "-d", json.dumps(request), cluster.address, f"elastrain.v1.{method}").stdout

    assert "elastrain.v1.JobService" in run(*grpcurl, cluster.address, "list").stdout
    name = json.loads(call("JobService/CreateJob", job={"spec": {"shell_command": "echo hello"}}))["name"]
    chunks = re.findall(r'"data": "(.*)"', call("JobService/ReadLog", name=name, follow=True))
    assert b"".join(map(base64.b64decode, chunks)) == b"hello\n"
    assert json.loads(call("JobService/GetJob", name=name))["state"] == "STATE_SUCCEEDED"


def test_the_sdks_are_fresh_and_a_changed_proto_is_caught(tmp_path):
    for name in ("protos", "scripts", "sdk"):
        shutil.copytree(
            ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("node_modules", "__pycache__")
        )
    check = [tmp_path / "scripts/generate_sdks.sh", "--check"]
    run(*check)

    with (tmp_path / "protos/elastrain/v1/folder.proto").open("a") as proto:
        proto.write("message Added {}\n")

    assert "folder.proto" in run(*check, code=1).stderr
