"""The Kubernetes manifests, the systemd units and the alert rules, each put before its real tool."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.stack import deploy_with_secrets
from tests.support.tools import ROOT, free_port, is_listening, require
from tests.support.waiting import wait_for


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def assert_flags_exist(arguments):
    """An unknown flag fails before the help is shown."""
    result = run(sys.executable, "-m", "elastrain", *arguments, "--help")
    assert result.returncode == 0, result.stderr


@pytest.fixture
def kubectl(machine):
    """For an API server of the test's own."""
    etcd, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    machine.start(
        "etcd",
        require("etcd"),
        *(f"--{flag}={etcd}" for flag in ("listen-client-urls", "advertise-client-urls")),
        *(f"--{flag}={peer}" for flag in ("listen-peer-urls", "initial-advertise-peer-urls")),
        f"--initial-cluster=default={peer}",
    )
    token, keys = os.urandom(16).hex(), deploy_with_secrets(machine.folder) / "secrets/tls"
    (machine.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": keys / "server.pem",
        "tls-private-key-file": keys / "server-key.pem",
        "token-auth-file": "tokens.csv",
        "service-cluster-ip-range": "192.0.2.0/24",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": keys / "server.pem",
        "service-account-signing-key-file": keys / "server-key.pem",
    }
    machine.start("api", require("kube-apiserver"), *(f"--{flag}={value}" for flag, value in flags.items()))
    server = [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={keys / 'ca.pem'}"]
    own = [f"--kubeconfig={os.devnull}", f"--cache-dir={machine.folder / 'cache'}", f"--token={token}"]

    def kubectl(*arguments, **options):
        return run(require("kubectl"), *server, *own, *arguments, **options)

    def is_ready():
        assert machine.processes["api"].poll() is None, (machine.folder / "api.log").read_text()
        return is_listening(port) and kubectl("create", "namespace", "elastrain").returncode == 0

    wait_for(is_ready, 180)
    return kubectl


@pytest.mark.slow
def test_a_real_api_server_accepts_the_manifests(machine, kubectl):
    rendered = kubectl("kustomize", machine.folder / "deploy").stdout
    dry_run = ["create", "--dry-run=server", "--validate=strict", "--output=yaml", "--filename=-"]
    documents = [text for text in rendered.split("\n---\n") if "\nkind: Namespace" not in text]

    accepted = kubectl(*dry_run, input="\n---\n".join(documents))

    assert (accepted.returncode, accepted.stderr) == (0, "")
    assert "unknown field" in kubectl(*dry_run, input=rendered.replace("hostPID", "hostPid")).stderr
    objects = {(each["kind"], each["metadata"]["name"]): each for each in map(yaml.safe_load, documents)}
    pods = {
        key: each["spec"]["template"] for key, each in objects.items() if "template" in each.get("spec", {})
    }
    assert {name for _, name in pods} == {
        *("job-manager", "gpu-expander", "mem-controller", "planner", "node", "nats", "postgres")
    }
    assert "certificates" not in str(pods["DaemonSet", "node"])

    # What the server leaves for later: references, and our own flags.
    for (_, name), pod in pods.items():
        (container,), known = pod["spec"]["containers"], set()
        for variable in container["env"]:
            assert set(re.findall(r"\$\((\w+)\)", variable.get("value", ""))) <= known
            known.add(variable["name"])
            if secret := variable.get("valueFrom", {}).get("secretKeyRef"):
                assert secret["key"] in objects["Secret", secret["name"]]["data"]
        assert set(re.findall(r"\$\((\w+)\)", str(container.get("args")))) <= known
        if service := objects.get(("Service", name)):
            assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
            assert [p["port"] for p in service["spec"]["ports"]] == [
                p["containerPort"] for p in container["ports"]
            ]
        if "elastrain" in container["image"]:
            assert_flags_exist(container["args"])


def test_a_nodes_pod_turns_off_the_group_kill_of_its_own_cgroup_alone(tmp_path):
    pod = yaml.safe_load((ROOT / "deploy/kubernetes/node.yaml").read_text())["spec"]["template"]["spec"]
    command = pod["containers"][0]["lifecycle"]["postStart"]["exec"]["command"]
    groups = [
        "kubepods/pod12-ab/node",
        "kubepods.slice/kubepods-pod12_ab.slice/node",
        "kubepods/pod34-cd/other",
    ]
    for group in groups:
        (tmp_path / group).mkdir(parents=True)
        (tmp_path / group / "memory.oom.group").write_text("1\n")

    command = [word.replace("/root/cgroups", str(tmp_path)) for word in command]
    run(*command, env={"POD_UID": "12-ab", "PATH": os.defpath})

    assert [int((tmp_path / group / "memory.oom.group").read_text()) for group in groups] == [0, 0, 1]


def test_systemd_accepts_the_units(tmp_path):
    programs = {
        "/opt/elastrain/bin": Path(sys.executable).parent,
        "/usr/sbin/nats-server": require("nats-server"),
    }
    units = sorted(shutil.copytree(ROOT / "deploy/systemd", tmp_path / "units").iterdir())
    for unit in units:
        text = unit.read_text()
        for command in re.findall(r"/opt/elastrain/bin/elastrain ([^$\n]+)", text):
            assert_flags_exist(shlex.split(command.replace("%i", "planner")))
        for installed, here in programs.items():
            text = text.replace(installed, str(here))
        unit.write_text(text)

    def complaints():
        result = run(require("systemd-analyze"), "verify", "--man=no", *units)
        return [line for line in result.stderr.splitlines() if "elastrain" in line or result.returncode]

    assert complaints() == []
    units[0].write_text(units[0].read_text().replace("User=", "Usr="))
    assert complaints()


def test_each_alert_fires_on_its_trouble_and_none_on_a_healthy_cluster(tmp_path):
    healthy = {
        'up{job="elastrain"}': "1x60",
        "elastrain_scheduler_silence_seconds": "1x60",
        "elastrain_disk_free_ratio": "0.5x60",
        'elastrain_node_online{node="one"}': "1x20 0 0 1x40",
        'elastrain_device_lost{device="one/gpu0"}': "0x60",
        "elastrain_unpublished_events": "0x38 3 2 0x20",
        'elastrain_calls_total{code="OK"}': "0+100x60",
        "elastrain_idle_jobs": "0x60",
        'elastrain_jobs{state="queued"}': "3x60",
    }
    troubles = [
        ("JobManagerDown", 'up{job="elastrain"}', "1x30 0x30"),
        ("ExpanderSilent", "elastrain_scheduler_silence_seconds", "1x30 " + "5 25 " * 10),
        ("DiskAlmostFull", "elastrain_disk_free_ratio", "0.05x60"),
        ("NodeLost", 'elastrain_node_online{node="one"}', "1x30 0x30"),
        ("DeviceLost", 'elastrain_device_lost{device="one/gpu0"}', "0x30 1x30"),
        ("EventsWaiting", "elastrain_unpublished_events", "0+1x60"),
        ("CallsFailing", 'elastrain_calls_total{code="INTERNAL"}', "_x35 1x25"),
        ("CallsFailing", 'elastrain_calls_total{code="INTERNAL"}', "1x35 2x25"),
        ("DevicesIdleWhileJobsWait", "elastrain_idle_jobs", "1x60"),
    ]

    def case(series, alerts):
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1} for alert in alerts]
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": firing, "eval_time": "40m", "exp_samples": expected}],
        }

    rules = Path(shutil.copy(ROOT / "deploy/prometheus/alerts.yml", tmp_path))
    cases = [
        case(healthy, []),
        *(case(healthy | {name: values}, [alert]) for alert, name, values in troubles),
    ]
    (tmp_path / "cases.yml").write_text(yaml.safe_dump({"rule_files": [rules.name], "tests": cases}))

    result = run(require("promtool"), "test", "rules", tmp_path / "cases.yml")

    assert result.returncode == 0, result.stdout + result.stderr
    assert {alert for alert, *_ in troubles} == set(re.findall(r"alert: (\w+)", rules.read_text()))
