from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.postgres import Postgres
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def test_acknowledged_submits_survive_kill_9_and_retried_ones_make_no_second_job(machine):
    machine.serve(nats=False)
    client = machine.admin
    client.whoami()

    with ThreadPoolExecutor(8) as pool:
        # The SDK retries by itself, so the calls that the kill cuts off are sent again.
        submits = [pool.submit(machine.submit, "true", client, name=f"job{n}") for n in range(200)]
        wait_for(lambda: sum(each.done() for each in submits) > 20)
        machine.kill("job-manager")
        assert not all(each.done() for each in submits)
        machine.start("job-manager")
        acknowledged = {each.result().id: f"job{n}" for n, each in enumerate(submits)}

    assert {job.id: job.name for job in client.jobs()} == acknowledged
    assert len(acknowledged) == 200


def test_a_request_id_is_remembered_across_a_restart_and_for_each_user(machine):
    machine.serve(nats=False)
    first = machine.cli("submit", "--request-id", "nightly", "--", "true").stdout.strip()
    machine.admin.whoami()
    machine.kill("job-manager")
    machine.start("job-manager")

    assert machine.submit("true", request_id="nightly").id == first
    assert machine.submit("true", machine.new_user()[0], request_id="nightly").id != first
    assert "already using" in machine.cli("serve", "job-manager", "--listen", "127.0.0.1:0", code=1).stderr


def test_a_second_job_manager_on_another_machine_is_refused_the_same_database(machine):
    with Postgres() as postgres:
        machine.env["ELASTRAIN_DATABASE_URL"] = postgres.new_database()
        machine.serve(nats=False)
        elsewhere = {"ELASTRAIN_HOME": str(machine.folder / "elsewhere")}

        second = machine.cli("serve", "job-manager", "--listen", "127.0.0.1:0", env=elsewhere, code=1)

        assert "Another job manager is already using this database" in second.stderr
        assert machine.submit("true").status().state == "queued"
