import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastrain import InvalidInputError
from elastrain.base import sweep
from elastrain.v1.job_pb2 import JobSpec


def test_each_combination_gets_its_values_as_variables_and_as_flags():
    specs = list(sweep.expand(JobSpec(argv=["t"]), sweep.read_axes(["lr=0.1, 0.01", "batch-size=32,64"])))
    assert [list(spec.argv[1:]) for spec in specs] == [
        [f"--lr={lr}", f"--batch-size={batch}"] for lr in ("0.1", "0.01") for batch in (32, 64)
    ]
    assert dict(specs[1].env) == {"lr": "0.1", "batch_size": "64"}


@pytest.mark.parametrize(
    ("line", "filled"),
    [
        ("t --rate {lr} {other}", "t --rate 1 {other}"),
        ("t $lr", "t $lr"),
        ("t ${lr}", "t ${lr}"),
        ("t $lrs", "t $lrs --lr=1"),
        ("t # uses {lr}'s $lr", "t --lr=1 # uses 1's $lr"),
        ("cd src && A=1 t '&&' > log 2>&1\n", "cd src && A=1 t '&&' > log 2>&1 --lr=1"),
        ("source env.sh\nt $(nproc) \\\n  -v;", "source env.sh\nt $(nproc) \\\n  -v --lr=1;"),
    ],
)
def test_a_value_that_the_command_mentions_is_no_flag(line, filled):
    assert next(sweep.expand(JobSpec(shell_command=line), {"lr": ["1"]})).shell_command == filled


@given(
    st.text("a '\"$`\\;{}*\n", min_size=1, max_size=6),
    st.sampled_from(["{v}", "'{v}'", '"{v}"', "''{v}", "\"\"'{v}'"]),
)
def test_a_value_stays_text_in_a_shell_line(value, place):
    (spec,) = sweep.expand(JobSpec(shell_command=f"printf %s {place}"), {"v": [value]})
    assert subprocess.check_output(["sh", "-c", spec.shell_command], text=True) == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["lr"], "has no values"),
        (["lr=1", "lr=2"], "given twice"),
        (["lr=1,,2"], "not empty"),
        (["a b=1"], "not a name"),
        (["a=[1,2"], "lacks a ]"),
        (["a='1,2"], "never closed"),
        (["a=9..0"], "runs backwards"),
        (["lr=1e-5..0.1"], "no range of whole numbers"),
        (["a=0..999999999999"], "limit of 1000"),
        (["a-b=1", "a_b=2"], "one variable"),
        ([f"{name}=1,2,3,4,5,6" for name in "abcd"], "1296 jobs"),
    ],
)
def test_a_bad_sweep_is_refused(flags, message):
    with pytest.raises(InvalidInputError, match=message):
        sweep.expand(JobSpec(argv=["t"]), sweep.read_axes(flags))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[64,32],[128,64]", ["[64,32]", "[128,64]"]),
        ("(1,(2,3)), {a: ']', b: 2}", ["(1,(2,3))", "{a: ']', b: 2}"]),
        ("'a,b',\"c, d\",e\\,f", ["a,b", "c, d", "e,f"]),
        ("it's,bob's", ["it's", "bob's"]),
        ("-1..1,7", ["-1", "0", "1", "7"]),
        ("08..10", ["08", "09", "10"]),
        ("'0..9',../data,1.2.3", ["0..9", "../data", "1.2.3"]),
    ],
)
def test_values_are_parted_as_people_mean_them(text, values):
    assert sweep.read_axes([f"v={text}"]) == {"v": values}


@pytest.mark.parametrize(
    "command",
    [
        "python t.py && echo done",
        "python t.py | tee log",
        "python t.py; python u.py",
        "python t.py\necho done",
        "python t.py || true",
        "python t.py &",
        "(python t.py)",
        "for i in 1 2; do python t.py; done",
        "bash -c 'python t.py'",
        ["bash", "-lc", "python t.py && echo done"],
        ["python", "t.py", "$lr"],
    ],
)
def test_a_value_that_might_miss_the_script_is_refused_with_the_way_to_write_it(command):
    spec = JobSpec(shell_command=command) if isinstance(command, str) else JobSpec(argv=command)
    with pytest.raises(InvalidInputError, match=r"Write .*\{lr\}"):
        sweep.expand(spec, {"lr": ["1"]})


@pytest.mark.parametrize("line", ["printf %s", 'printf %s "$@"', "printf %s --v={v}", 'printf %s "--v=$v"'])
def test_a_value_reaches_a_line_that_the_job_gives_to_a_shell_itself(line):
    (spec,) = sweep.expand(JobSpec(argv=["env", "sh", "-ec", line]), {"v": ["a; b"]})
    assert subprocess.check_output(spec.argv, env=os.environ | dict(spec.env), text=True) == "--v=a; b"
