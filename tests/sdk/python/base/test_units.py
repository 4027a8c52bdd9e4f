import pytest

from elastrain import InvalidInputError
from elastrain.base import units


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("16Gi", 16 * 2**30),
        ("16GB", 16 * 10**9),
        ("16 gb", 16 * 10**9),
        ("1.5GiB", 3 * 2**29),
        ("512m", 512 * 10**6),
    ],
)
def test_sizes(text, size):
    assert units.parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("16", "has no unit"),
        ("0", "not above zero"),
        ("-1", "not above zero"),
        ("lots", "not a size"),
        ("9" * 20 + "TB", "range"),
    ],
)
def test_a_bad_size_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        units.parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("5h30m", 19800), ("2 days", 172800), ("1.5H", 5400), ("20ms", 0.02)]
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["6", "", "-1h", "1h banana", "1:30"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(InvalidInputError):
        units.parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.012, "12ms"), (8.54, "8.5s"), (200, "3m20s"), (3599.9, "60m"), (19800, "5h30m")]
)
def test_durations_are_shown_in_their_two_largest_units(seconds, text):
    assert units.format_duration(seconds) == text
