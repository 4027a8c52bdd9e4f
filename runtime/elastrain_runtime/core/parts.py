"""Into how many parts a batch is cut."""

from typing import NamedTuple

MIN_NORMALIZED_ROWS = 32
# Below these, launching a part's kernels takes longer than running them. Both are estimates.
BUSY_ROWS = 32
BUSY_TOKENS = 8000


class Parts(NamedTuple):
    number: int
    sentence: str = ""
    """Why there are fewer than were asked for, as a clause."""
    remark: str = ""
    """What is wrong with as many as were asked for, as a clause."""


class BatchSize(NamedTuple):
    rows: int
    tokens_in_a_row: int = 0
    """0 unless the rows are sequences of ids."""


def parts_for(
    batch: BatchSize, asked: int, is_defaulted: bool, has_statistics: bool, is_on_a_gpu: bool
) -> Parts:
    """BatchNorm uses each part's own statistics, and those of a few rows harm the model."""
    rows, advice = batch.rows, "For more, use larger batches, or set logical_workers"
    limits = [Parts(asked)]
    if has_statistics and is_defaulted:
        why = f"BatchNorm needs {MIN_NORMALIZED_ROWS} rows in a part, and a batch has {rows}"
        limits.append(Parts(max(rows // MIN_NORMALIZED_ROWS, 1), f"{why}. {advice}"))
    elif has_statistics and rows < 2 * asked:
        limits.append(Parts(1, f"BatchNorm needs two rows in each of {asked} parts, and a batch has {rows}"))
    if is_on_a_gpu:
        size, least, unit = rows, BUSY_ROWS, "rows"
        if batch.tokens_in_a_row:
            size, least, unit = rows * batch.tokens_in_a_row, BUSY_TOKENS, "tokens"
        why = f"a part needs about {least:,} {unit} to keep a GPU busy, and a batch has {size:,}"
        if is_defaulted:
            limits.append(Parts(max(size // least, 1), f"{why}. {advice}"))
        elif size // least < asked > 1:
            limits[0] = Parts(asked, remark=why)
    return min(limits, key=lambda parts: parts.number)
