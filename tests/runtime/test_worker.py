import signal
import subprocess
import sys

STOPPED_WHILE_ITS_CHIEF_ENDS = """
import signal, threading
from unittest import mock
from elastrain_runtime import worker

def dial(address, hello):
    signal.raise_signal(signal.SIGTERM)
    raise worker.LinkLost("the chief has ended")

worker.network_of = lambda settings: mock.Mock(dial=dial)
worker.Member = lambda *arguments: mock.Mock(must_leave=threading.Event())
worker._work(mock.Mock(is_data_worker=False, nccl={}), "the chief's address", "json:loads")
"""


def test_a_stop_is_obeyed_though_the_chief_can_no_longer_be_reached():
    ended = subprocess.run([sys.executable, "-c", STOPPED_WHILE_ITS_CHIEF_ENDS], capture_output=True)
    assert ended.returncode == 128 + signal.SIGTERM, ended.stderr
