import subprocess

import pytest

from elastrain.base import job_spec
from elastrain.v1.job_pb2 import JobSpec


@pytest.mark.parametrize(
    ("line", "code", "printed"),
    [
        ("echo a\nfalse\necho b", 1, "a"),
        ("true && sh -c 'exit 3' && echo a  # a remark\necho b", 3, ""),
        ("true &&\n  false &&\n  echo a\necho b", 1, ""),
        ("(exit 3)\necho later", 3, ""),
        ("false && (echo a)\necho later", 1, ""),
        ("(exit 5) &&\n  echo b \\\n  c 2>&1\necho later", 5, ""),
        ("for n in 1 2; do\n  false && echo $n\ndone\necho later", 1, ""),
        ("false && cat <<EOF\nx\nEOF\necho later", 1, ""),
        ("sh -c 'exit 3' | tee /dev/null", 3, ""),
        ("./missing.py 2>&1 | wc -l\necho b", 127, "1"),
        # What the author has dealt with, or means as a condition:
        ("false; echo a\n", 0, "a"),
        ("false || true\necho a", 0, "a"),
        ("set +e\nfalse && true\nfalse\necho a", 0, "a"),
        ("[ -e missing ] && rm missing\necho a", 0, "a"),
        ("if\n true && false\nthen echo a\nelse echo b\nfi", 0, "b"),
        ("f() {\n false && true\n}\nf || echo a", 0, "a"),
        ("cat <<'END'\nx && y\nEND\necho 'a && b\nc'", 0, "x && y a && b c"),
        ("set +e\n(exit 6) && true\necho $?", 0, "6"),
        ("true && for n in 1\ndo echo $n\ndone", 0, "1"),
        ("case a in\n a) true && echo a;;\nesac", 0, "a"),
        ("echo $((1 << 2)) ${#0}>/dev/null\ntrue && sleep 0 &\nwait", 0, ""),
        ("true && f() (\n echo a\n)\nf", 0, "a"),
        ("true && f() {\n echo a\n}\nf", 0, "a"),
        ("true && if true; then\n echo a\nfi", 0, "a"),
        ("yes | head -1 | tee /dev/null\necho a", 0, "y a"),
        ("grep x /dev/null | wc -l", 0, "0"),
    ],
)
def test_a_line_fails_where_one_of_its_commands_does(line, code, printed, tmp_path):
    argv = job_spec.command_line(JobSpec(shell_command=line))
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (code, printed.split())
