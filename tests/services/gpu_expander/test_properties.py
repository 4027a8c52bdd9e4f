"""What holds on any cluster, whatever comes and goes."""

from collections import Counter
from dataclasses import replace
from itertools import count, islice

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from elastrain_gpu_expander.allocation.fair_share import TURN_SECONDS
from elastrain_gpu_expander.model.snapshot import Snapshot, User
from elastrain_gpu_expander.model.throughput import Speeds
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import NOON, job, measured, node, settled

# Shrinking a failure takes minutes.
EXAMPLES = settings(max_examples=120, phases=[Phase.generate])
STEP_TIMES = st.dictionaries(st.sampled_from([1, 2, 3, 4, (2, 2), (4, 2)]), st.sampled_from([0.2, 0.5, 1, 3]))


@st.composite
def histories(draw):
    """Half are of whole devices alone. The others add shares, foreign memory, pins, bars and data workers."""
    is_mixed = draw(st.booleans())

    def maybe(plain, *others):
        return draw(st.sampled_from([plain, *others])) if is_mixed else plain

    nodes = [
        node(
            f"n{n}",
            gpus := draw(st.integers(0, 4)),
            draw(st.integers(1, 8)) * maybe(1, 3),
            draw(st.sampled_from(["T4", "V100"])),
            offers=[maybe(16, 16, 15, 10, 5) for _ in range(gpus)],
            overhead=maybe(0, 1),
            lost=maybe((), (), (), (0,)),
            memory_bytes=maybe(0, 8),
        )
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
            live=draw(st.booleans()),
            resumable=draw(st.sampled_from([True, True, False])),
            urgent=draw(st.sampled_from([False] * 5 + [True])),
            barred_nodes=maybe(frozenset(), frozenset(), frozenset(), frozenset({"n0"}), frozenset({"n1"})),
            gpus=draw(st.sampled_from([1, 1, 1, 0, 2])),
            cpus=draw(st.integers(1, 2)),
            exact=draw(st.booleans()),
            priority=draw(st.integers(1, 3)),
            speeds=draw(st.just(Speeds()) | STEP_TIMES.map(measured)),
            steps_left=draw(st.sampled_from([None, 50, 1e5])),
            share=maybe(0, 2, 3, 5, 7, 10, 15),
            auto=maybe(False, True),
            memory_bytes=maybe(0, 0, 3),
            pinned_node=maybe("", "", "", "", "", "n1"),
            min_data_workers=maybe(0, 0, 1),
            wanted_data_workers=maybe(0, 0, 3),
            wait_fraction=maybe(0, 0.3, 0.9),
        )
        for n in range(draw(st.integers(1, 6)) + maybe(0, 3))
    ]
    return Snapshot(users, tuple(nodes), (), maybe(False, True), maybe(4, 2)), jobs


def portion(snapshot, worker):
    sizes = {device.id: device.memory_bytes for machine in snapshot.nodes for device in machine.devices}
    return sum(worker.grant_bytes / sizes[each] if worker.shared else 1 for each in worker.device_ids)


def never_gives_too_much(before, changes, after):
    """At the worst moment: the starts are made, and nothing that was to stop is gone yet."""
    held = [(each, worker) for each in before.jobs for worker in each.workers]
    data_workers = Counter(worker.node for each in before.jobs for worker in each.data_workers)
    started = set()
    for each in after.jobs:
        if count := len(changes[each.id].start):
            held += [(each, worker) for worker in each.workers[-count:]]
            started.update(device for worker in each.workers[-count:] for device in worker.device_ids)
        data_workers.update(changes[each.id].start_data_workers)
    for machine in after.nodes:
        here = [each for each, worker in held if worker.node == machine.name]
        assert sum(each.cpus for each in here) + data_workers[machine.name] <= machine.cpus
        assert not machine.memory_bytes or sum(each.memory_bytes for each in here) <= machine.memory_bytes
        for device in (device for device in machine.devices if device.id in started):
            tenants = [(each.id, worker) for each, worker in held if device.id in worker.device_ids]
            assert not device.lost
            assert sum(worker.grant_bytes for _, worker in tenants) <= device.offered_bytes
            assert len(tenants) == 1 or all(worker.shared for _, worker in tenants)
            assert len(tenants) == len(dict(tenants)) <= after.jobs_per_card
    for name in {each.user for each in after.jobs if each.gpus and changes[each.id].start}:
        user = after.users[name]
        total = sum(portion(after, worker) for each, worker in held if each.user == name)
        assert user.quota is None or total <= user.quota


def keeps_the_rules(before, changes, after):
    never_gives_too_much(before, changes, after)
    kinds = {device.id: device.type for machine in after.nodes for device in machine.devices}
    drained = {machine.name for machine in after.nodes if machine.draining}
    for old, new in zip(before.jobs, after.jobs, strict=True):
        change = changes[new.id]
        has, had = kept(new), kept(old)
        assert not has or old.floor <= len(has) <= new.max_workers
        assert not has or not had or has[0] == had[0]
        assert has or not had or new.resumable or change.is_eviction
        assert not change.is_eviction or not old.urgent
        assert new.live or not had or has in ([], had)
        assert not new.exact or len({kinds[d] for worker in new.workers for d in worker.device_ids}) <= 1
        assert bool(change.start) + bool(change.stop) + bool(change.regrants) <= 1
        assert not change.regrants or (old.auto and old.live and old.resumable)
        assert not change.regrants or not all(each.workers for each in before.jobs)
        assert all(place.cap_bytes >= new.needed_bytes for place in change.start if place.devices)
        nodes = {*(place.node for place in change.start), *change.start_data_workers}
        assert nodes.isdisjoint(drained | new.barred_nodes)
        assert not new.pinned_node or nodes <= {new.pinned_node}
        assert len(new.data_workers) <= max(new.min_data_workers, new.wanted_data_workers)
        assert change.reason.endswith(".") or old.workers != old.staying


def kept(each):
    """The places of the workers that stay, or have a successor."""
    return [(w.node, w.device_ids) for w in each.workers if w.next_grant_bytes or not w.stopping]


def fits(snapshot, waiting):
    """By counting, and so independently of the policy's own search. Under a quota, a share counts whole."""
    held = [(each, worker) for each in snapshot.jobs for worker in each.workers]
    quota = snapshot.users[waiting.user].quota
    used = sum(portion(snapshot, worker) for each, worker in held if each.user == waiting.user)
    if waiting.gpus and quota is not None and used + waiting.min_workers * waiting.gpus > quota:
        return False

    def has_room(device):
        tenants = [worker for _, worker in held if device.id in worker.device_ids]
        if not waiting.needed_bytes:
            return not tenants and device.offered_bytes >= 8
        if not tenants and waiting.gpus == 1:
            return waiting.needed_bytes <= device.offered_bytes
        granted = sum(worker.grant_bytes for worker in tenants) + waiting.needed_bytes + device.overhead_bytes
        is_open = len(tenants) < snapshot.jobs_per_card and all(worker.shared for worker in tenants)
        return is_open and granted <= device.offered_bytes

    room = Counter()
    for machine in snapshot.nodes:
        is_closed = machine.draining or machine.name in waiting.barred_nodes
        if is_closed or waiting.pinned_node not in ("", machine.name):
            continue
        here = [each for each, worker in held if worker.node == machine.name]
        workers = (machine.cpus - sum(each.cpus for each in here)) // waiting.cpus
        if machine.memory_bytes and waiting.memory_bytes:
            left = machine.memory_bytes - sum(each.memory_bytes for each in here)
            workers = min(workers, left // waiting.memory_bytes)
        kind = machine.devices[0].type if machine.devices and waiting.exact and waiting.gpus else ""
        if waiting.gpus:
            devices = sum(has_room(device) for device in machine.devices if not device.lost)
            workers = min(workers, devices // waiting.gpus)
        room[kind] += workers if waiting.device_type in ("", kind) else 0
    return max(room.values(), default=0) >= waiting.min_workers


def learnt(snapshot):
    """Each running `auto` job has found out what it needs."""
    jobs = (
        replace(each, needed_bytes=4) if each.auto and each.workers and not each.needed_bytes else each
        for each in snapshot.jobs
    )
    return replace(snapshot, jobs=tuple(jobs))


def at_rest(snapshot, now):
    short = {each.id for each in snapshot.jobs if each.urgent and len(each.staying) < each.min_workers}
    evicted = set()

    def check(before, changes, after):
        keeps_the_rules(before, changes, after)
        evicted.update(job_id for job_id, change in changes.items() if change.is_eviction)
        short.update(each.id for each in after.jobs if each.urgent and not each.staying)

    snapshot = settled(learnt(snapshot), now, check)
    assert not evicted or any(
        len(each.workers) >= each.min_workers for each in snapshot.jobs if each.id in short
    )
    changes = decide(snapshot, now)
    if not any("is reserved for" in change.reason for change in changes.values()):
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
    late = job("late", "z", 2, urgent=True, waiting_since=now)
    snapshot = at_rest(replace(snapshot, jobs=(*snapshot.jobs, late)), now)
    while snapshot.jobs:
        now += gap
        snapshot = at_rest(replace(snapshot, jobs=snapshot.jobs[1:]), now)


@settings(EXAMPLES, max_examples=40)
@given(histories())
def test_so_they_do_for_a_user_with_so_many_jobs_that_some_are_put_off(history):
    snapshot, jobs = history
    known = {"user": "x", "priority": 1, "device_seconds": 1.0, "submitted_at": NOON - 600}
    many = [replace(each, id=f"{each.id}-{n}", **known) for n in range(1 + 9 // len(jobs)) for each in jobs]
    snapshot = replace(snapshot, jobs=tuple(many))
    for turn in range(4):
        snapshot = at_rest(snapshot, NOON + turn * TURN_SECONDS / 2)
        snapshot = replace(snapshot, jobs=snapshot.jobs[1:])


@EXAMPLES
@given(histories(), st.integers(0, 2))
def test_a_lowered_quota_is_met_as_far_as_that_loses_no_work(history, quota):
    snapshot, jobs = history
    snapshot = settled(replace(snapshot, jobs=tuple(jobs)), NOON + 60)  # so that they are on their turns
    snapshot = at_rest(replace(snapshot, users=dict.fromkeys("xyz", User(quota=quota))), NOON + 90)
    for name in "xyz":
        holders = [each for each in snapshot.jobs if each.user == name and each.gpus and each.workers]
        if sum(portion(snapshot, worker) for each in holders for worker in each.workers) > quota:
            # An urgent job stays where, once suspended, it would evict one that cannot resume.
            assert not any(each.resumable and not each.urgent for each in holders)
            assert not all(each.resumable for each in holders)
            assert all(len(each.workers) == each.min_workers for each in holders if each.live)


@EXAMPLES
@given(histories())
def test_jobs_that_fell_below_their_minimums_grow_back_within_the_rules(history):
    snapshot, jobs = history
    alone = tuple(replace(each, min_workers=1, max_workers=1) if each.live else each for each in jobs)
    snapshot = settled(replace(snapshot, jobs=alone))
    asked = [
        replace(now, min_workers=then.min_workers, max_workers=then.max_workers)
        for now, then in zip(snapshot.jobs, jobs, strict=True)
    ]
    settled(replace(snapshot, jobs=tuple(asked)), NOON + 60, keeps_the_rules)


@EXAMPLES
@given(histories())
def test_nothing_changes_without_a_cause(history):
    """Rests and patience are causes, so they get the time to run out. The next one is a turn away."""
    snapshot, jobs = history
    snapshot = replace(snapshot, jobs=tuple(jobs))
    for minute in range(6):
        snapshot = settled(learnt(snapshot), NOON + 60 * minute)
    for minute in range(6, 10):
        assert not any(each.acts for each in decide(snapshot, NOON + 60 * minute).values())


@settings(EXAMPLES, max_examples=40)
@given(histories(), st.sampled_from([0, 4]))
def test_no_job_that_fits_the_empty_cluster_starves_under_a_stream_of_newcomers(history, share):
    snapshot, jobs = history
    owed = {each.id for each in jobs if fits(snapshot, each)}
    snapshot = replace(snapshot, jobs=tuple(jobs))
    turns_had = Counter()
    for turn in range(60):
        now = NOON + turn * TURN_SECONDS
        fields = {"resumable": False, "waiting_since": now, "priority": 1, "share": share}
        small = [job(f"{user}{turn}", user, **fields) for user in "xyz"]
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


@settings(EXAMPLES, max_examples=60)
@given(histories(), st.booleans(), st.booleans(), st.sampled_from([5, 60]))
def test_a_job_that_fits_starts_though_others_have_older_backlogs_without_end(
    history, resumable, has_limits, tick
):
    """Each job of the backlogs lasts one to three ticks. Those that have claims already may go first."""
    snapshot, (first, *_) = history
    wanted = replace(first, user="z", urgent=False)
    if not fits(snapshot, wanted):
        return
    fields = {
        "resumable": resumable,
        "seconds_allowed": 3 * tick if has_limits else None,
        "waiting_since": NOON - 600,
    }
    backlog = (job(f"{user}{n}", user, **fields) for n in count() for user in "xy")
    ticks_had = Counter()
    snapshot = settled(replace(snapshot, jobs=tuple(islice(backlog, 24))))
    snapshot = replace(snapshot, jobs=(*snapshot.jobs, wanted))
    for turn in range(50):
        snapshot = settled(snapshot, NOON + turn * tick, keeps_the_rules)
        *others, wanted = snapshot.jobs
        if wanted.workers:
            return
        ticks_had.update(each.id for each in others if each.workers)
        left = [each for each in others if ticks_had[each.id] < 1 + int(each.id[1:]) % 3]
        left = [replace(e, seconds_allowed=(3 - ticks_had[e.id]) * tick) if has_limits else e for e in left]
        snapshot = replace(snapshot, jobs=(*left, *islice(backlog, len(others) - len(left)), wanted))
    raise AssertionError(decide(snapshot, NOON + 50 * tick)[wanted.id].reason)
