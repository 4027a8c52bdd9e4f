import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from elastrain import InvalidInputError, sweep
from elastrain.v1.job_pb2 import JobSpec


def test_each_combination_gets_its_values_as_variables_and_as_flags():
    specs = sweep.expand(JobSpec(argv=["t"]), sweep.read_axes(["lr=0.1, 0.01", "batch-size=32,64"]))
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
    ],
)
def test_a_value_that_the_command_mentions_is_no_flag(line, filled):
    assert sweep.expand(JobSpec(shell_command=line), {"lr": ["1"]})[0].shell_command == filled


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
        ([f"{name}=1,2,3,4,5,6" for name in "abcd"], "1296 jobs"),
    ],
)
def test_a_bad_sweep_is_refused(flags, message):
    with pytest.raises(InvalidInputError, match=message):
        sweep.expand(JobSpec(argv=["t"]), sweep.read_axes(flags))
