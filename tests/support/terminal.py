"""The command on a real terminal, as a person runs it."""

import contextlib

import pexpect

PROMPT = r"job \d+:\w+[$#] "


@contextlib.contextmanager
def on_a_terminal(cluster, *arguments, **env):
    child = pexpect.spawn(
        cluster.program,
        list(map(str, arguments)),
        cwd=cluster.workdir,
        env=cluster.env | {"TERM": "xterm-256color"} | env,
        dimensions=(30, 120),
        encoding="utf-8",
        timeout=60,
    )
    child.delaybeforesend = None
    with contextlib.closing(child):
        yield child


def ask(child, line, answer):
    """Choose an answer that the line's own echo does not hold."""
    child.send(f"{line}\r")
    child.expect(answer)
    return child.match


def exit_code(child):
    child.expect(pexpect.EOF)
    return child.wait()


def login(cluster, token, address=None):
    return {"ELASTRAIN_TOKEN": token, "ELASTRAIN_ADDRESS": address or cluster.address}
