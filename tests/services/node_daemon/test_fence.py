import socket
import time
from contextlib import closing

import pytest

from elastrain.base.rpc.connection import Connection
from elastrain_node_daemon import fence
from elastrain_node_daemon.fence import Contact
from tests.support.link import Link


def wins_time(address):
    with closing(Connection(address, "token")) as connection:
        contact = Contact(connection)
        contact.heard(time.monotonic() - 20, 30)
        return contact.probe()


def test_workers_may_go_on_while_the_job_manager_is_down():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert wins_time(f"127.0.0.1:{unused.getsockname()[1]}")


@pytest.mark.slow
def test_and_while_it_answers_but_not_behind_a_proxy_that_has_lost_it(cluster, monkeypatch):
    with Link(int(cluster.address.rpartition(":")[2])) as proxy:
        with monkeypatch.context() as patient:  # a busy machine is slow to answer
            patient.setattr(fence, "_PROBE_SECONDS", 60.0)
            assert wins_time(proxy.address)
        with proxy.cut():
            assert not wins_time(proxy.address)
