import queue
import socket
import ssl

import numpy as np
import pytest

from elastrain_kit import certificates
from elastrain_runtime.core import rendezvous
from elastrain_runtime.core.errors import LinkLost
from elastrain_runtime.core.rendezvous import Credentials, Rendezvous


def network(secret):
    given = certificates.group_credentials(secret)
    pem = given.authority.decode(), (given.certificate + given.key).decode()
    return Rendezvous("127.0.0.1", Credentials(secret, *pem), 5.0)


@pytest.fixture(params=["one machine", "two machines"])
def is_far(request, monkeypatch):
    if request.param == "two machines":
        monkeypatch.setattr(rendezvous, "stays_on_this_machine", lambda connection: False)
    return request.param == "two machines"


def test_workers_of_one_job_exchange_arrays_inside_tls_when_machines_apart(is_far):
    callers = queue.Queue()
    address = network("job").listen(lambda *caller: callers.put(caller))
    arrays = [
        np.arange(10**6, dtype="float32"),
        np.array([b"text"], object),
        np.zeros((0, 3)),
        np.array(True),
    ]

    near = network("job").dial(address, {"worker_id": 2})
    hello, far = callers.get(timeout=10)
    near.send({"kind": "step"}, arrays[1:])
    near.send({}, [arrays[0][:1000]])

    assert hello == {"worker_id": 2}
    header, received = far.receive(10)
    assert (header, [each.tolist() for each in received]) == (
        {"kind": "step"},
        [e.tolist() for e in arrays[1:]],
    )
    assert far.receive(10)[1][0].tolist() == list(range(1000))
    assert isinstance(near._socket, ssl.SSLSocket) == is_far


def test_a_caller_without_the_jobs_secret_gets_no_link(is_far):
    callers = queue.Queue()
    address = network("job").listen(lambda *caller: callers.put(caller))

    with pytest.raises(LinkLost):
        network("another job").dial(address, {})
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as stranger:
        stranger.sendall(b"P" + bytes(64))
    network("job").dial(address, {"is": "ours"})

    assert callers.get(timeout=10)[0] == {"is": "ours"}
    assert callers.empty()
