"""Data workers change how soon batches come, and nothing else. Here they are servers on threads."""

import contextlib
import functools
import time
import traceback

import grpc
import numpy as np
import pytest

from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def start(kit):
    """Starts a data worker, or with `trainer` a trainer's input, for the length of the test."""
    with contextlib.ExitStack() as stack:
        yield lambda build, trainer=False, **arguments: stack.enter_context(
            contextlib.closing((kit.opened if trainer else kit.DataWorker)(build, **arguments))
        )


@pytest.fixture(scope="module")
def augmented(kit):
    tf = kit.tf

    def build():
        rows = tf.data.Dataset.range(200).map(lambda row: (row, tf.random.normal([3]), tf.as_string(row)))
        return rows.shuffle(50).batch(4)

    return build


@pytest.fixture(scope="module")
def alone(kit, augmented):
    return [kit.digests(epoch) for epoch in kit.epochs_of(augmented)]


@pytest.mark.parametrize("count", [1, 3])
def test_any_number_of_data_workers_gives_the_same_bytes_in_the_same_order(
    kit, start, augmented, alone, count
):
    workers, trainer = [start(augmented) for _ in range(count)], start(augmented, trainer=True)
    kit.use(trainer, workers)

    assert [kit.digests(kit.epoch_of(trainer, epoch)) for epoch in (0, 1)] == alone
    assert all(worker.made for worker in workers)


def test_so_does_killing_one_and_adding_two_within_an_epoch(kit, start, augmented, alone):
    workers, trainer = [start(augmented) for _ in range(5)], start(augmented, trainer=True)
    kit.use(trainer, workers[:3])

    def meddle(index):
        if index == 5:
            workers[0].close()  # and the job manager has not noticed yet
        if index == 15:
            kit.use(trainer, workers)

    assert kit.digests(kit.epoch_of(trainer, 0, meddle)) == alone[0]
    assert kit.digests(kit.epoch_of(trainer, 1)) == alone[1]
    assert workers[3].made and workers[4].made
    assert wait_for(lambda: trainer.remotes.silent_ids(0)) == [workers[0].address[0]]


def test_a_frozen_data_workers_batches_are_made_elsewhere_and_it_is_used_again_later(
    kit, start, augmented, alone
):
    worker, trainer = start(augmented), start(augmented, trainer=True)
    kit.use(trainer, [worker])
    worker.thawed.clear()

    assert kit.digests(kit.epoch_of(trainer, 0)) == alone[0]
    assert worker.made == 0
    worker.thawed.set()
    wait_for(lambda: kit.digests(kit.epoch_of(trainer, 1)) == alone[1] and worker.made > 2)


def test_nothing_is_made_far_ahead_of_a_trainer_that_stands_still(kit, start, augmented):
    worker, trainer = start(augmented), start(augmented, trainer=True)
    kit.use(trainer, [worker])
    trainer.training.batch(kit.SEED, kit.Place(0, 0, 0, 0))
    wait_for(lambda: worker.made >= 2)
    time.sleep(0.3)  # time enough for all 100, if nothing held it back

    assert worker.made <= 8


@pytest.mark.parametrize("name", ["Augmenting", "zipped_and_filtered", "padded_text"])
def test_they_serve_py_datasets_unknown_lengths_and_text(kit, pipelines, files, start, name):
    build = functools.partial(getattr(pipelines, name), files)
    worker, trainer = start(build), start(build, trainer=True)
    kit.use(trainer, [worker])

    served = [kit.digests(kit.epoch_of(trainer, epoch)) for epoch in (0, 1)]

    assert served == [kit.digests(epoch) for epoch in kit.epochs_of(build)]
    assert worker.made


def test_a_batch_can_be_larger_than_any_message(kit, start):
    def build():
        return kit.tf.data.Dataset.range(4).map(lambda row: (row, kit.tf.range(row, row + 400_001))).batch(2)

    trainer = start(build, trainer=True)
    kit.use(trainer, [start(build)])
    from elastrain.data.source import Order

    piece, _ = trainer.remotes.all[0].make(
        trainer.opened["training"], Order(0, kit.Place(0, 1, 0, 1), kit.WHOLE)
    )

    assert piece.arrays[1].nbytes > 4 * 1024**2
    assert np.array_equal(piece.arrays[1], np.arange(400_001) + np.array([[2], [3]]))


def test_an_error_in_the_scripts_map_is_raised_by_the_trainer_when_it_reaches_that_batch(kit, start):
    tf, reached = kit.tf, []

    def check(row):
        if row == 30:
            raise ValueError("the user's own mistake")
        return row

    def build():
        return tf.data.Dataset.range(99).map(lambda row: tf.numpy_function(check, [row], tf.int64)).batch(4)

    trainer = start(build, trainer=True)
    kit.use(trainer, [start(build), start(build)])
    with pytest.raises(tf.errors.OpError) as raised:
        kit.epoch_of(trainer, 0, reached.append)

    text = "".join(traceback.format_exception_only(raised.value))
    assert reached[-1] == 7
    assert "in check" in text and "the user's own mistake" in text
    assert text.endswith("failed in row 2 of batch 7 of pass 0 over the input (both count from 0).\n")


def test_a_data_worker_with_other_data_makes_nothing(kit, start):
    def rows(last):
        return lambda: kit.tf.data.Dataset.from_tensor_slices([*range(20), last]).map(kit.tf.square).batch(2)

    worker, trainer = start(rows(0)), start(rows(3), trainer=True)
    kit.use(trainer, [worker])

    assert kit.epoch_of(trainer)[-1][0] == [9]
    assert wait_for(lambda: worker.server.differing_input) == "training"
    assert worker.made == 0


@pytest.mark.parametrize("secret", [None, "another job's"])
def test_a_call_needs_the_jobs_token(kit, start, augmented, secret):
    from elastrain.v1.batch_service_pb2 import MakeBatchRequest
    from elastrain.v1.batch_service_pb2_grpc import BatchServiceStub

    worker = start(augmented)
    metadata = [("authorization", kit.Access(secret, 0).authorization)] if secret else []
    with grpc.insecure_channel(worker.server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        responses = BatchServiceStub(channel).MakeBatch(MakeBatchRequest(input="training"), metadata=metadata)
        with pytest.raises(grpc.RpcError) as raised:
            next(responses)

    assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert not worker.server.differing_input


@pytest.mark.parametrize("trainer_uses_tls", [True, False])
def test_under_tls_a_data_worker_answers_only_over_tls(kit, start, augmented, alone, trainer_uses_tls):
    worker = start(augmented, access=kit.Access("secret", 0, tls=True))
    trainer = start(augmented, trainer=True, access=kit.Access("secret", 0, trainer_uses_tls))
    kit.use(trainer, [worker])

    assert kit.digests(kit.epoch_of(trainer)) == alone[0]
    assert (
        bool(wait_for(lambda: worker.made or trainer.remotes.silent_ids(0)) and worker.made)
        == trainer_uses_tls
    )
