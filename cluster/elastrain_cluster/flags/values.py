"""Times and sizes in flags. An error names the flag."""

from elastrain import InvalidInputError
from elastrain.base.units import parse_duration, parse_size


def seconds(text: str) -> float:
    if (value := parse_duration(text)) < 0.1:
        raise InvalidInputError("it must be at least 100ms.")
    return value


def seconds_of(flag: str, text: str) -> float:
    from elastrain.base.readers.yaml_file import Value

    return Value(text, flag).parse(seconds)


def size_of(flag: str, text: str | None) -> int | None:
    from elastrain.base.readers.yaml_file import Value

    return None if text is None else Value(text, flag).parse(parse_size)
