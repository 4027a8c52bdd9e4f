import subprocess

import pytest

from elastrain.v1.job_pb2 import JobSpec
from elastrain_node_daemon.shell import argv_of


@pytest.mark.parametrize(
    ("command", "code", "printed"),
    [
        ("(exit 3)\necho later", 3, ""),
        ("echo a\n(exit 4) && echo b  # it's a chain\necho later\n", 4, "a\n"),
        ("(exit 5) &&\n  echo b \\\n  c 2>&1\necho later", 5, ""),
        ("for n in 1 2; do\n  false && echo $n\ndone\necho later", 1, ""),
        ("false && cat <<EOF\nx\nEOF\necho later", 1, ""),
        ("false; echo one line is as written", 0, "one line is as written\n"),
        ("false || echo handled\ntrue && echo next", 0, "handled\nnext\n"),
        ("[ -f absent ] && echo found\necho later", 0, "later\n"),
        ("set +e\n(exit 6) && true\necho $?", 0, "6\n"),
        ("if false && true\nthen echo a\nelse echo b\nfi", 0, "b\n"),
        ("true && for n in 1\ndo echo $n\ndone", 0, "1\n"),
        ("case a in\n a) true && echo a;;\nesac", 0, "a\n"),
        (
            "cat <<'EOF'\nit's a && b\nEOF\necho 'c && d\ne' \"f && g\nh\"",
            0,
            "it's a && b\nc && d\ne f && g\nh\n",
        ),
        ("echo $((1 << 2)) ${#0}>/dev/null\ntrue && sleep 0 &\nwait", 0, ""),
    ],
)
def test_a_command_of_several_lines_ends_at_its_first_failing_line(command, code, printed):
    ran = subprocess.run(argv_of(JobSpec(shell_command=command)), capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (code, printed, "")
