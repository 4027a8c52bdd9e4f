"""CSV as spreadsheets save it: any usual delimiter, title rows, any letter case, and decimal commas."""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from elastrain.base.errors import InvalidInputError

MOST_TITLE_ROWS = 50
MAX_LINES = 500_000  # a short row takes a hundred times its bytes in memory
MAX_CELLS = 5_000_000

_DELIMITERS = ",;\t|"
_BLANKS = {"", "-", "\u2013", "\u2014", "n/a", "na", "#n/a", "nan", "none", "null"}
_DOLLARS = re.compile(r"us\$|\$|usd", re.IGNORECASE)
_NUMBER = re.compile(r"\+?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}([.,' \u2019])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


class AmbiguousNumberError(InvalidInputError):
    """As `1,200` is."""


@dataclass(frozen=True)
class Row:
    place: str  # `prices.csv:7`
    cells: dict[str, str]  # by column key

    def text(self, key: str) -> str:
        return self.cells.get(key, "")

    def has(self, key: str) -> bool:
        """Whether the cell holds more than a mark such as `-` or `n/a`."""
        return self.text(key).casefold() not in _BLANKS


@dataclass(frozen=True)
class Sheet:
    titles: dict[str, str]  # each column's heading as typed, by its key
    rows: list[Row]
    delimiter: str

    def error(self, row: Row, key: str, message: str) -> InvalidInputError:
        return InvalidInputError(f"{row.place}: {self.titles[key]}: {message}")

    def number(self, row: Row, key: str, decimal_mark: str) -> float:
        try:
            return parse_number(row.text(key), decimal_mark)
        except InvalidInputError as error:
            raise self.error(row, key, str(error)) from None

    def decimal_mark(self, keys: Iterable[str]) -> str:
        """`.` or `,`, as the plain cases in these columns show. Empty if they show both, or neither."""
        numbers = {_bare(row.text(key)) for key in keys for row in self.rows}
        plain = (
            n for n in numbers if re.fullmatch(r"[\d.,]+", n) and not _THOUSANDS_OR_DECIMALS.fullmatch(n)
        )
        marks = {found[-1] for number in plain if (found := re.findall(r"[.,]", number))}
        if not marks and self.delimiter == "," and not any("," in number for number in numbers):
            return "."  # who writes decimal commas does not part columns by them
        return marks.pop() if len(marks) == 1 else ""


def column_key(title: str) -> str:
    """The same for `SpotPrice`, `spot_price` and `Spot Price ($/h)`."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", title).casefold()


def parse_number(text: str, decimal_mark: str = "") -> float:
    """`1.5`, `1,5` or `$1,200.50`. Only `decimal_mark` can settle what `1,200` means."""
    number = _bare(text)
    if _THOUSANDS_OR_DECIMALS.fullmatch(number):
        whole, decimals = re.sub(r"[.,]", "", number), number.replace(",", ".")
        if not decimal_mark:
            raise AmbiguousNumberError(f'"{text}" can be read in two ways. Write {whole} or {decimals}0.')
        return float(decimals if decimal_mark in number else whole)
    if grouped := _GROUPED_NUMBER.fullmatch(number):
        number = number.replace(grouped[1], "")
    if not _NUMBER.fullmatch(number):
        raise InvalidInputError(f'"{text}" is not a number of zero or more. Write, say, 2 or 2.5.')
    return float(number.replace(",", "."))


def parse_sheet(text: str, source: str, required: Collection[str]) -> Sheet:
    """The header is the first row with all the `required` columns. `a|b` among them stands for either."""
    if "\0" in text:
        raise InvalidInputError(f"{source} is not a text file. Save it as CSV.")
    if text.count("\n") > MAX_LINES:
        raise InvalidInputError(f"{source} has more than the limit of {MAX_LINES:,} lines.")
    if max(map(text.count, _DELIMITERS)) > MAX_CELLS:
        raise InvalidInputError(f"{source} has more than the limit of {MAX_CELLS:,} cells.")
    lines = io.StringIO(text + "\n").readlines()
    header_line, delimiter, header = _find_header(lines, source, required)
    keys = [column_key(title) for title in header]
    titles: dict[str, str] = {}
    for key, title in zip(keys, header, strict=True):
        if key in titles:
            raise InvalidInputError(f'{source}:{header_line}: there are two columns "{title}". Keep one.')
        if key:
            titles[key] = title.strip()
    rows = []
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True)
    place = f"{source}:{header_line + 1}"
    try:
        for cells in reader:
            if cells and cells[-1].endswith("\n") and header_line + reader.line_num == len(lines):
                raise InvalidInputError(f"{place}: a quote is opened and never closed. Close or remove it.")
            cells = [cell.strip() for cell in cells]
            if any(cells[len(keys) :]):
                raise InvalidInputError(
                    f"{place}: this row has {len(cells)} values for {len(keys)} columns. "
                    f'Put quotes round a value that holds "{delimiter}".'
                )
            is_remark = len(cells) == 1 and cells[0].startswith("#")
            if any(cells) and not is_remark and cells != [title.strip() for title in header]:
                rows.append(Row(place, dict(zip(keys, cells, strict=False))))
            place = f"{source}:{header_line + reader.line_num + 1}"
    except csv.Error as error:
        raise InvalidInputError(f"{place}: this is not valid CSV: {error}. Is a quote left open?") from None
    return Sheet(titles, rows, delimiter)


def _find_header(lines: list[str], source: str, required: Collection[str]) -> tuple[int, str, list[str]]:
    fewest_missing = list(required)
    for (number, line), delimiter in itertools.product(
        enumerate(lines[:MOST_TITLE_ROWS], start=1), _DELIMITERS
    ):
        cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
        keys = set(map(column_key, cells))
        missing = [names for names in required if keys.isdisjoint(map(column_key, names.split("|")))]
        if not missing and len(cells) > 1:
            return number, delimiter, cells
        fewest_missing = min(fewest_missing, missing or fewest_missing, key=len)
    missing_names, all_names = (", ".join(names).replace("|", " or ") for names in (fewest_missing, required))
    raise InvalidInputError(
        f"{source}: found no column {missing_names}. A header row must name: {all_names}."
    )


def _bare(text: str) -> str:
    return _DOLLARS.sub("", text).replace("\u00a0", " ").replace("\u202f", " ").strip()
