"""What holds on any cluster, whatever comes and goes."""

from collections import Counter
from dataclasses import replace

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from elastrain_gpu_expander.policy import decide
from elastrain_gpu_expander.shares import TURN_SECONDS
from elastrain_gpu_expander.snapshot import Snapshot, User
from elastrain_gpu_expander.speeds import Speeds
from tests.gpu_expander.builders import NOON, job, measured, node, settled

# Shrinking a failure takes minutes.
EXAMPLES = settings(max_examples=80, phases=[Phase.generate])
STEP_TIMES = st.dictionaries(st.sampled_from([1, 2, 3, 4, (2, 2), (4, 2)]), st.sampled_from([0.2, 0.5, 1, 3]))


@st.composite
def histories(draw):
    nodes = [
        node(f"n{n}", draw(st.integers(0, 4)), draw(st.integers(1, 8)), draw(st.sampled_from(["T4", "V100"])))
        for n in range(draw(st.integers(1, 4)))
    ]
    users = {
        name: User(
            draw(st.sampled_from([1, 1, 3])), draw(st.none() | st.integers(0, 5)), draw(st.integers(0, 2))
        )
        for name in "xyz"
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
            speeds=draw(st.just(Speeds()) | STEP_TIMES.map(measured)),
            steps_left=draw(st.sampled_from([None, 50, 1e5])),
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
        assert user.quota is None or sum(e.gpus for e, _ in still_there if e.user == name) <= user.quota
    kinds = {device.id: device.type for machine in after.nodes for device in machine.devices}
    drained = {machine.name for machine in after.nodes if machine.draining}
    for old, new in zip(before.jobs, after.jobs, strict=True):
        change = changes[new.id]
        assert len(new.staying) == 0 or new.min_workers <= len(new.staying) <= new.max_workers
        assert not new.staying or not old.staying or new.staying[0] == old.staying[0]
        assert new.staying or not old.staying or new.resumable
        assert new.live or not old.staying or new.staying in ((), old.staying)
        assert not new.exact or len({kinds[d] for worker in new.workers for d in worker.device_ids}) <= 1
        assert not (change.start and change.stop)
        assert drained.isdisjoint(place.node for place in change.start)
        assert change.reason.endswith(".") or old.workers != old.staying


def fits(snapshot, waiting):
    """By counting, and so independently of the policy's own search."""
    held = [(each, worker) for each in snapshot.jobs for worker in each.workers]
    quota = snapshot.users[waiting.user].quota
    wanted = (
        sum(each.gpus for each, _ in held if each.user == waiting.user) + waiting.min_workers * waiting.gpus
    )
    if waiting.gpus and quota is not None and wanted > quota:
        return False
    room = Counter()
    for machine in (machine for machine in snapshot.nodes if not machine.draining):
        here = [each for each, worker in held if worker.node == machine.name]
        workers = (machine.cpus - sum(each.threads for each in here)) // waiting.threads
        kind = machine.devices[0].type if machine.devices and waiting.exact and waiting.gpus else ""
        if waiting.gpus:
            workers = min(workers, (len(machine.devices) - sum(each.gpus for each in here)) // waiting.gpus)
        room[kind] += workers if waiting.device_type in ("", kind) else 0
    return max(room.values(), default=0) >= waiting.min_workers


def at_rest(snapshot, now):
    snapshot = settled(snapshot, now, keeps_the_rules)
    changes = decide(snapshot, now)
    if not any("is reserved for it" in change.reason for change in changes.values()):
        assert [each.id for each in snapshot.jobs if not each.workers and fits(snapshot, each)] == []
    return snapshot


@EXAMPLES
@given(histories(), st.sampled_from([0, 100]))
def test_as_jobs_come_and_go_and_a_node_drains_the_rules_hold_and_no_device_idles(history, gap):
    (snapshot, jobs), now = history, NOON
    for arriving in jobs:
        now += gap
        snapshot = at_rest(
            replace(snapshot, jobs=(*snapshot.jobs, replace(arriving, waiting_since=now))), now
        )
    first, *others = snapshot.nodes
    snapshot = at_rest(replace(snapshot, nodes=(replace(first, draining=True), *others)), now)
    assert not any(w.node == first.name for each in snapshot.jobs if each.resumable for w in each.workers)
    while snapshot.jobs:
        now += gap
        snapshot = at_rest(replace(snapshot, jobs=snapshot.jobs[1:]), now)


@EXAMPLES
@given(histories())
def test_nothing_changes_without_a_cause(history):
    """Rests and patience are causes, so they get the time to run out. The next one is a turn away."""
    snapshot, jobs = history
    snapshot = replace(snapshot, jobs=tuple(jobs))
    for minute in range(6):
        snapshot = settled(snapshot, NOON + 60 * minute)
    for minute in range(6, 10):
        assert not any(each.start or each.stop for each in decide(snapshot, NOON + 60 * minute).values())


@settings(EXAMPLES, max_examples=30)
@given(histories())
def test_no_job_that_fits_the_empty_cluster_starves_under_a_stream_of_newcomers(history):
    snapshot, jobs = history
    owed = {each.id for each in jobs if fits(snapshot, each)}
    snapshot = replace(snapshot, jobs=tuple(jobs))
    turns_had = Counter()
    for turn in range(60):
        now = NOON + turn * TURN_SECONDS
        small = [job(f"{user}{turn}", user, resumable=False, waiting_since=now, priority=1) for user in "xyz"]
        snapshot = settled(replace(snapshot, jobs=(*snapshot.jobs, *small)), now, keeps_the_rules)
        running = [each for each in snapshot.jobs if each.workers]
        owed -= {each.id for each in running}
        if not owed:
            break
        turns_had.update(each.id for each in running)
        # Lengths differ, so that the cluster is seldom empty by chance.
        unfinished = (each for each in snapshot.jobs if turns_had[each.id] < 1 + ord(each.id[0]) % 3)
        snapshot = replace(snapshot, jobs=tuple(unfinished))
    assert not owed
