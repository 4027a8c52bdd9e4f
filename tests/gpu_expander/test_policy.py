from collections import Counter
from dataclasses import replace
from itertools import count

from hypothesis import given, settings
from hypothesis import strategies as st

from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.snapshot import Device, Job, Node, Snapshot, User, Worker

_worker_ids = count(1)


def node(name="n", gpus=4, cpus=64, kind="T4"):
    return Node(name, cpus, tuple(Device(f"{name}/{index}", kind, 16) for index in range(gpus)))


def job(name, user, low=1, high=None, holds=(), **fields):
    workers = tuple(Worker(next(_worker_ids), device.split("/")[0], (device,)) for device in holds)
    return Job(
        name,
        user,
        low,
        high or low,
        **{"logical_workers": high or low, "resumable": True} | fields,
        workers=workers,
    )


def cluster(*things, **users):
    jobs = tuple(each for each in things if isinstance(each, Job))
    nodes = tuple(each for each in things if isinstance(each, Node))
    return Snapshot({each.user: User() for each in jobs} | users, nodes, jobs)


def carried_out(snapshot, changes):
    """The next snapshot: warned workers are gone, and the changes have been made."""
    jobs = []
    for each in snapshot.jobs:
        change = changes.get(each.id)
        workers = [replace(w, stopping=bool(change) and w.id in change.stop) for w in each.staying]
        kind = each.device_type
        for place in change.start if change else []:
            workers.append(
                Worker(next(_worker_ids), place.node, tuple(device.id for device in place.devices))
            )
            kind = place.devices[0].type if each.exact and place.devices else kind
        jobs.append(replace(each, workers=tuple(workers), device_type=kind))
    return replace(snapshot, jobs=tuple(jobs))


def settled(snapshot, check=lambda before, changes, after: None):
    for _ in range(30):
        changes = decide(snapshot)
        after = carried_out(snapshot, changes)
        check(snapshot, changes, after)
        if after == snapshot:
            return snapshot
        snapshot = after
    raise AssertionError("the policy never settles")


def sizes(snapshot):
    return {each.id: len(each.workers) for each in settled(snapshot).jobs}


ALL_FOUR = ("n/0", "n/1", "n/2", "n/3")


def test_a_job_grows_onto_idle_devices():
    assert sizes(cluster(node(), job("a", "vision", 1, 4, holds=["n/0"]))) == {"a": 4}


def test_a_newcomer_takes_half_of_a_borrowed_cluster_and_the_chief_stays():
    borrowed = cluster(node(), job("a", "vision", 1, 4, holds=ALL_FOUR), job("b", "speech", 1, 4))
    changes = decide(borrowed)

    assert changes["a"].stop == [worker.id for worker in borrowed.jobs[0].workers[2:]]
    assert changes["b"].start == []
    assert changes["b"].reason == "Needs 1 device, and waits for workers of job a to stop."
    assert sizes(borrowed) == {"a": 2, "b": 2}


def test_shares_follow_weights_and_users_not_numbers_of_jobs():
    many = [job(f"a{n}", "vision") for n in range(8)]
    result = sizes(cluster(node(gpus=8), *many, job("b", "speech", 1, 8, live=False), speech=User(weight=3)))
    assert (result.pop("b"), sum(result.values())) == (6, 2)


def test_a_size_that_shortens_no_step_is_not_taken():
    assert sizes(cluster(node(gpus=3), job("a", "vision", 1, 4))) == {"a": 2}
    assert sizes(cluster(node(gpus=3), job("a", "vision", 3, logical_workers=4))) == {"a": 3}


def test_a_quota_holds_even_with_idle_devices_and_is_the_reason():
    limited = settled(cluster(node(), job("a", "vision", 2), job("b", "vision"), vision=User(quota=2)))
    assert [len(each.workers) for each in limited.jobs] == [2, 0]
    assert decide(limited)["b"].reason == "Needs 1 device, and vision's jobs already take 2 of a quota of 2."


def test_a_lowered_quota_or_range_shrinks_a_job():
    assert sizes(cluster(node(), job("a", "vision", 1, 4, holds=ALL_FOUR), vision=User(quota=1))) == {"a": 1}
    assert sizes(cluster(node(), job("a", "vision", 1, 2, holds=ALL_FOUR, logical_workers=4))) == {"a": 2}


def test_shrinking_comes_before_suspending():
    elastic, rigid = job("a", "vision", 1, 3, holds=ALL_FOUR[:3]), job("b", "vision", holds=["n/3"])
    assert sizes(cluster(node(), elastic, rigid, job("c", "speech"))) == {"a": 2, "b": 1, "c": 1}


def test_only_a_job_that_can_resume_is_suspended():
    def with_two_jobs(resumable):
        held = [job(name, "vision", holds=[f"n/{n}"], resumable=resumable) for n, name in enumerate("ab")]
        return cluster(node(gpus=2), *held, job("c", "speech"))

    assert sizes(with_two_jobs(resumable=True)) == {"a": 1, "b": 0, "c": 1}
    assert sizes(with_two_jobs(resumable=False)) == {"a": 1, "b": 1, "c": 0}
    assert (
        decide(with_two_jobs(False))["c"].reason
        == "Needs 1 device, with 0 free; job a holds 1, job b holds 1."
    )


def test_nobody_is_cut_for_a_job_that_still_would_not_fit():
    pinned = job("b", "vision", holds=["n/3"], resumable=False)
    changes = decide(
        cluster(node(), job("a", "vision", 1, 3, holds=ALL_FOUR[:3]), pinned, job("c", "speech", 4))
    )
    assert not any(change.stop for change in changes.values())


def test_priority_orders_only_a_users_own_jobs():
    assert sizes(cluster(node(gpus=1), job("a", "vision"), job("b", "vision", priority=3))) == {
        "a": 0,
        "b": 1,
    }
    assert sizes(cluster(node(gpus=1), job("a", "vision"), job("b", "speech", priority=3))) == {
        "a": 1,
        "b": 0,
    }


def test_a_restart_job_stops_all_of_its_workers_to_change_size():
    small = cluster(node(), job("a", "vision", 1, 3, holds=["n/0"], live=False))
    assert decide(small)["a"].stop == [small.jobs[0].workers[0].id]
    assert sizes(small) == {"a": 3}


def test_workers_stay_on_one_node_and_an_exact_job_on_one_type():
    (placed,) = settled(cluster(node("small", 1), node("large", 4), job("a", "vision", 2))).jobs
    assert {worker.node for worker in placed.workers} == {"large"}
    mixed = [node("old", 2, kind="NVIDIA A10"), node("new", 2, kind="NVIDIA A100-SXM4-80GB")]
    assert sizes(cluster(*mixed, job("a", "vision", 1, 4))) == {"a": 2}
    assert sizes(cluster(*mixed, job("a", "vision", 1, 4, exact=False))) == {"a": 4}
    assert sizes(cluster(*mixed, job("a", "vision", 1, 4, exact=False, gpu_types=("a10",)))) == {"a": 2}


def test_cpus_limit_workers_and_are_the_reason():
    busy = settled(
        cluster(node(cpus=4), job("a", "vision", threads=3), job("b", "speech", gpus=0, threads=2))
    )
    assert sum(len(each.workers) for each in busy.jobs) == 1
    assert any("CPUs for each worker" in change.reason for change in decide(busy).values())


@st.composite
def histories(draw):
    nodes = [
        node(f"n{n}", draw(st.integers(0, 4)), draw(st.integers(1, 8)), draw(st.sampled_from(["T4", "V100"])))
        for n in range(draw(st.integers(1, 3)))
    ]
    users = {
        name: User(draw(st.sampled_from([1, 1, 3])), draw(st.none() | st.integers(0, 5))) for name in "xyz"
    }
    jobs = [
        job(
            str(n),
            draw(st.sampled_from("xyz")),
            low := draw(st.integers(1, 3)),
            low + draw(st.integers(0, 4)),
            live=(live := draw(st.booleans())),
            resumable=not live or draw(st.booleans()),
            gpus=draw(st.sampled_from([1, 1, 1, 0, 2])),
            threads=draw(st.integers(1, 2)),
            exact=draw(st.booleans()),
            priority=draw(st.integers(1, 3)),
        )
        for n in range(draw(st.integers(1, 6)))
    ]
    return Snapshot(users, tuple(nodes), ()), jobs


def keeps_the_rules(before, changes, after):
    held = [(each, worker) for each in after.jobs for worker in each.workers]
    still_there = held + [(each, w) for each in before.jobs for w in each.workers if w.stopping]
    devices = Counter(device for _, worker in still_there for device in worker.device_ids)
    assert set(devices.values()) <= {1}
    for machine in after.nodes:
        assert (
            sum(each.threads for each, worker in still_there if worker.node == machine.name) <= machine.cpus
        )
    for name, user in after.users.items():
        assert (
            user.quota is None or sum(each.gpus for each, _ in still_there if each.user == name) <= user.quota
        )
    kinds = {device.id: device.type for machine in after.nodes for device in machine.devices}
    for old, new in zip(before.jobs, after.jobs, strict=True):
        assert len(new.staying) == 0 or new.min_workers <= len(new.staying) <= new.max_workers
        assert new.staying or not old.staying or new.resumable
        assert not new.exact or len({kinds[d] for worker in new.workers for d in worker.device_ids}) <= 1
        assert changes[new.id].reason.endswith(".")


@settings(max_examples=150)
@given(histories())
def test_as_jobs_come_and_go_the_rules_hold_and_the_cluster_settles(history):
    snapshot, jobs = history
    for arriving in jobs:
        snapshot = settled(replace(snapshot, jobs=(*snapshot.jobs, arriving)), keeps_the_rules)
    while snapshot.jobs:
        snapshot = settled(replace(snapshot, jobs=snapshot.jobs[1:]), keeps_the_rules)
