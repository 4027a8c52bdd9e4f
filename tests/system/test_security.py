"""TLS, Unix accounts, tokens that expire, and each user's limits."""

import os
import shutil
import ssl
import urllib.request
from pathlib import Path

import pytest

import elastrain
from elastrain.base.rpc import tls
from elastrain_cluster.commands.security import identity_of_job_manager
from elastrain_job_manager.auth.limits import CallRate
from elastrain_kit.certificates import ensure_certificates
from tests.support.cluster import log_of, succeeded
from tests.support.waiting import wait_for


@pytest.mark.slow
def test_with_tls_every_port_has_it_and_tokens_pin_its_authority(machine, tmp_path):
    machine.up("--slots", "0", "--no-nats", "--tls-dir", machine.home / "cluster/tls")
    machine.join("second", "--slots", "1", "--no-isolate-users")
    alice, token = machine.new_user()
    job = machine.submit("echo hello | tee out", alice)

    succeeded(job)
    assert (log_of(job), len(job.download_outputs(tmp_path / "out"))) == ("hello\n", 1)
    assert machine.json("doctor")["ok"]
    trusting = ssl.create_default_context(cadata=tls.authority_in(token).decode())
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting)
    )
    assert opener.open(alice.dashboard_url() + "healthz").status == 200

    impostor = ensure_certificates(tmp_path / "other", []).read(tls.AUTHORITY_FILE)
    for wrong, message in [
        (tls.pinned(token, impostor), "is not of the cluster that the token is from"),
        (tls.secret_of(token), "If it uses TLS"),
        (token[:-9], "cut short"),
    ]:
        assert message in machine.cli("jobs", code=1, env={"ELASTRAIN_TOKEN": wrong}).stderr
    by_file = {
        "ELASTRAIN_TOKEN": tls.secret_of(token),
        "ELASTRAIN_CA_FILE": str(machine.home / "cluster/tls/ca.pem"),
    }
    machine.cli("jobs", env=by_file)


def test_a_token_with_an_authority_never_falls_back_to_plain_text(cluster, tmp_path):
    token = tls.pinned(cluster.token("admin"), ensure_certificates(tmp_path, []).read(tls.AUTHORITY_FILE))
    assert "has none" in cluster.cli("jobs", code=1, env={"ELASTRAIN_TOKEN": token}).stderr


def test_plain_text_beyond_loopback_takes_a_flag(machine, tmp_path):
    def job_manager(host, insecure=False):
        return identity_of_job_manager(tmp_path / "cluster", host, None, insecure)

    assert (job_manager("127.0.0.1"), job_manager("0.0.0.0", insecure=True)) == (None, None)
    assert job_manager("192.0.2.1") == job_manager("127.0.0.1") == tls.Identity(tmp_path / "cluster/tls")
    service = {"ELASTRAIN_SERVICE_TOKEN": "x" * 20}
    assert (
        "--insecure" in machine.cli("serve", "planner", "--listen", "192.0.2.1:0", code=2, env=service).stderr
    )


def test_a_cluster_that_had_no_tls_gets_it_beyond_loopback_and_says_so(tmp_path, capsys):
    old = Path(__file__).parents[1] / "formats/database-0001-checkpoint-1/home/cluster"
    (shutil.copytree(old, folder := tmp_path / "cluster") / "plain-text").touch()  # as 0.2 marked it

    assert identity_of_job_manager(folder, "192.0.2.1", None, True) is None
    assert identity_of_job_manager(folder, "192.0.2.1", None, False) == tls.Identity(folder / "tls")
    assert "Turn TLS on" in capsys.readouterr().err


def test_a_token_expires_and_can_be_renewed_and_only_its_hash_is_stored(cluster):
    token = cluster.cli("users", "add", "visitor", "--expires", "1d").stdout.strip()
    visitor = cluster.client(token)
    assert visitor.whoami().expires_at

    cluster.admin.set_expiry("visitor", 0)
    wait_for(lambda: "has expired" in cluster.cli("jobs", code=1, env={"ELASTRAIN_TOKEN": token}).stderr)
    cluster.cli("users", "set", "visitor", "--expires", "never")

    assert visitor.whoami().expires_at is None
    assert not any(token.encode() in path.read_bytes() for path in cluster.home.glob("cluster/elastrain.db*"))


def test_a_users_jobs_and_storage_are_limited_and_an_admins_are_not(machine):
    machine.up("--slots", "1", "--no-nats", "--jobs-per-user", "2", "--storage-per-user", "1MiB")
    alice, _ = machine.new_user()
    waiting = [machine.submit("true", alice, gpus=2) for _ in range(2)]
    with pytest.raises(elastrain.LimitError, match="has 2 jobs that have not ended"):
        machine.submit("true", alice)
    waiting[0].cancel()

    (machine.workdir / "data").write_bytes(os.urandom(2 * 2**20))
    with pytest.raises(elastrain.LimitError, match="the limit of 1MiB"):
        machine.submit("true", alice)
    machine.submit("true")
    (machine.workdir / "data").unlink()

    def is_refused():
        try:
            machine.submit("true", alice).wait()
        except elastrain.LimitError:
            return True

    large = machine.submit("head -c 2000000 /dev/urandom > out", alice)
    succeeded(large)
    waiting[0].clean()
    wait_for(is_refused)
    large.clean()
    assert not is_refused()


def test_a_fast_caller_is_slowed_and_then_refused_and_others_are_not():
    rate = CallRate(10)
    delays = [rate.delay_for("alice", 1000.0) for _ in range(119)]
    assert (delays[98], round(delays[-1], 3)) == (0, 1.9)
    with pytest.raises(elastrain.LimitError):
        [rate.delay_for("alice", 1000.0) for _ in range(2)]
    assert rate.delay_for("bob", 1000.0) == rate.delay_for("alice", 1003.0) == 0
