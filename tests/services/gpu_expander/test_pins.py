from elastrain_gpu_expander.model.snapshot import User
from elastrain_gpu_expander.policy import decide
from tests.services.gpu_expander.builders import NOON, cluster, job, node, nodes_of, sizes


def test_a_pinned_job_and_its_data_workers_run_only_on_its_node():
    pinned = job("a", "vision", 1, 4, pinned_node="y")
    assert nodes_of(cluster(node("x"), node("y", 2), pinned)) == {"a": ["y", "y"]}
    hungry = job("a", "vision", holds=["y/0"], pinned_node="y", wanted_data_workers=4)
    assert decide(cluster(node("x"), node("y", cpus=2), hungry), NOON)["a"].start_data_workers == ["y"]


def test_a_job_whose_node_is_absent_says_so_and_blocks_nobody():
    snapshot = cluster(
        node(), job("a", "vision", 4, pinned_node="vm", waiting_since=0), job("b", "vision", 4)
    )
    change = decide(snapshot, NOON)["a"]
    assert (change.reason, change.queue_place) == ("Waits for its leased VM: vm.", 0)
    assert sizes(snapshot) == {"a": 0, "b": 4}


def test_a_leased_node_takes_no_other_job_and_counts_in_no_share_or_quota():
    own = job("b", "vision", 1, 8, live=False), job("c", "speech", 1, 8, live=False)
    snapshot = cluster(
        node(),
        node("vm", 8, leased=True),
        job("a", "vision", 4, pinned_node="vm"),
        *own,
        vision=User(quota=3),
    )
    assert nodes_of(snapshot) == {"a": ["vm"] * 4, "b": ["n"] * 2, "c": ["n"] * 2}
