"""The command on a real terminal, as a person runs it."""

import os
import subprocess
import termios

import pexpect
from pexpect.fdpexpect import fdspawn

PROMPT = r"job \d+:\w+[$#] "


class Terminal(fdspawn):
    """pexpect's own `spawn` forks, which now and then crashes the child of a process that uses gRPC."""

    def __init__(self, command, **options):
        ours, its = os.openpty()
        super().__init__(ours, encoding="utf-8", timeout=120, use_poll=True)
        self.resize(30, 120)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command], stdin=its, stdout=its, stderr=its, **options
        )
        os.close(its)

    def resize(self, rows, columns):
        termios.tcsetwinsize(self.child_fd, (rows, columns))

    def close(self):
        """As when its window is closed."""
        super().close()
        self.process.wait(60)


def on_a_terminal(cluster, *arguments, **env):
    env = cluster.env | {"TERM": "xterm-256color"} | env
    return Terminal([cluster.program, *map(str, arguments)], cwd=cluster.workdir, env=env)


def ask(child, line, answer):
    """Choose an answer that the line's own echo does not hold."""
    child.send(f"{line}\r")
    child.expect(answer)
    return child.match


def exit_code(child):
    child.expect(pexpect.EOF)
    return child.process.wait()


def login(cluster, token, address=None):
    return {"ELASTRAIN_TOKEN": token, "ELASTRAIN_ADDRESS": address or cluster.address}
