from dataclasses import replace

from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import NOON, cluster, job, node, settled, sizes


def starved(name, device, wait=0.5, wanted=4, **fields):
    return job(name, "vision", holds=[device], wait_fraction=wait, wanted_data_workers=wanted, **fields)


def places(snapshot):
    return {each.id: sorted(w.node for w in each.data_workers) for each in settled(snapshot).jobs}


def test_a_job_gets_what_it_wants_beside_its_trainer_and_then_on_any_open_node():
    others = node("plain", 0, cpus=8), node("drained", 0, draining=True), node("vm", 0, leased=True)
    assert places(cluster(node(cpus=2), *others, starved("a", "n/0", wanted=3))) == {
        "a": ["n", "plain", "plain"]
    }


def test_those_that_are_no_longer_wanted_or_have_no_trainer_stop():
    fewer, waiting = (
        starved("a", "n/0", wanted=1, data_on="nnn"),
        job("b", "x", min_data_workers=1, data_on="n"),
    )
    assert places(cluster(node(gpus=1), fewer, waiting)) == {"a": ["n"], "b": []}


def test_scarce_cpus_go_to_minimums_and_then_where_devices_wait_most():
    def counts(*jobs):
        return [len(each) for each in places(cluster(node(cpus=4), *jobs)).values()]

    assert counts(starved("a", "n/0", 0.1), starved("b", "n/1", 0.8)) == [0, 2]
    assert counts(starved("a", "n/0", 0, min_data_workers=1), starved("b", "n/1", 0.8)) == [1, 1]
    assert counts(starved("a", "n/0", 0.7, share=1), starved("b", "n/1", 0.7)) == [0, 2]


def test_a_cpu_does_not_go_to_and_fro_as_the_waits_answer_to_it():
    snapshot = cluster(node(cpus=5), starved("a", "n/0"), starved("b", "n/1"))
    history = []
    for tick in range(8):
        loads = (5.5, 4.5) if tick % 2 else (4.5, 5.5)
        waits = (
            1 - (len(each.data_workers) + 1) / load for each, load in zip(snapshot.jobs, loads, strict=True)
        )
        jobs = tuple(
            replace(each, wait_fraction=wait) for each, wait in zip(snapshot.jobs, waits, strict=True)
        )
        snapshot = settled(replace(snapshot, jobs=jobs))
        history.append([each.data_workers for each in snapshot.jobs])
    assert list(map(len, history[0])) == [1, 2]
    assert history == [history[0]] * 8


def test_data_workers_make_way_for_a_trainer_which_starts_once_they_are_gone():
    snapshot = cluster(
        node(cpus=4), starved("a", "n/0", min_data_workers=3, data_on="nnn"), job("b", "x", cpus=2)
    )
    changes = decide(snapshot, NOON)
    assert (len(changes["a"].stop_data_workers), changes["b"].start) == (2, [])
    assert sizes(snapshot) == {"a": 1, "b": 1}
    assert places(snapshot)["a"] == ["n"]
