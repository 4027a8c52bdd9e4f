"""Which jobs did best. `compare`, the SDK and the dashboard all rank here, so they cannot disagree."""

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from elastrain.base.errors import InvalidInputError
from elastrain.base.job_status import JobStatus
from elastrain.v1.search_pb2 import Search

_LISTED_METRICS = 30
_HELD_OUT = frozenset({"val", "valid", "validation", "eval", "dev", "test"})
_FALLING = re.compile(
    r".*(loss|losses|error|errors|entropy|divergence|distance|hinge)"
    r"|err|r?msl?e|mae|s?mape|logcosh|poisson|kld?|nll|bce|ce|perplexity|ppl|bpc|bpb|wer|cer|eer|ter"
    r"|fid|kid|lpips|brier|ece|hausdorff|regret|false|fpr|fnr|cost|latency|time|seconds"
)
_RISING = re.compile(
    r".*(acc|accuracy|auc|precision|recall|iou|similarity|correlation|likelihood)"
    r"|auroc|auprc?|prc|f|fbeta|fmeasure|r2|dice|jaccard|m?ap|bleu|rouge(l|lsum)?|meteor|chrf|psnr|ssim"
    r"|sensitivity|specificity|true|tpr|tnr|kappa|mcc|corr|pearsonr?|spearmanr?|ndcg|mrr|hits?|em|match"
    r"|elbo|rewards?|returns?|success|win|throughput"
)
_VAGUELY_RISING = re.compile(r".*scores?|top")
"""They count only where no other word does: a Brier score and a top-5 error fall."""


@dataclass(frozen=True)
class Ranking:
    jobs: list[JobStatus]
    """Those that succeeded, best first; then the unfinished; then the others; then those with no value."""
    by: str | None
    """None if no job has a metric."""
    highest_first: bool
    metrics: list[str]
    """All that any job has, the most telling first."""
    best: JobStatus | None
    """The first, if it succeeded with a finite value, and it is known which way is better."""
    summary: str
    """Sentences for people: what the order means, and who won."""


def rank(jobs: Iterable[JobStatus], by: str | None = None, highest_first: bool | None = None) -> Ranking:
    """By default by val_loss, or else loss, in the direction that the metric's name tells."""
    by_id = sorted(jobs, key=lambda job: int(job.id))
    names = sorted({name for job in by_id for name in job.metrics}, key=_column_order)
    if by and by not in names:
        raise InvalidInputError(_missing(by, names))
    if not names:
        return Ranking(by_id, None, False, [], None, "No job shows a metric, so they are not ranked.")

    metric = by or default_metric(names)
    rises = higher_is_better(metric) if highest_first is None else highest_first
    valued = [job for job in by_id if _has_value(job, metric)]
    valued.sort(key=lambda job: job.metrics[metric], reverse=bool(rises))
    valued.sort(key=lambda job: (job.state != "succeeded", job.ended))
    ordered = valued + [job for job in by_id if not _has_value(job, metric)]
    best = valued[0] if valued and valued[0].state == "succeeded" and rises is not None else None
    columns = [metric, *(name for name in names if name != metric)]
    return Ranking(ordered, metric, bool(rises), columns, best, _summary(ordered, metric, rises, best))


def rank_trials(
    jobs: Collection[JobStatus], search: Search | None, by: str | None, highest_first: bool | None
) -> Ranking:
    """A search is ranked by its own metric, unless another is asked for or no trial has that one yet."""
    if search is None or not search.metric or (by and by != search.metric):
        return rank(jobs, by, highest_first)
    if by or any(search.metric in job.metrics for job in jobs):
        return rank(jobs, search.metric, search.highest_is_best if highest_first is None else highest_first)
    others = rank(jobs, None, highest_first)
    return replace(others, best=None, summary=f"No trial has reported {search.metric}, which it searches by.")


def default_metric(names: Collection[str]) -> str:
    """A loss on held-out data, such as val_loss or eval_loss; or else the loss; or else the most telling."""
    losses = [name for name in names if _is_the_loss(name)]
    return "val_loss" if "val_loss" in names else min(losses or names, key=_column_order)


def higher_is_better(metric: str) -> bool | None:
    """None if the name does not tell.

    The last word that tells decides, because Keras puts an output's name first: `score_loss` falls.
    """
    words = _words(metric)
    if "at" in words[1:]:  # recall_at_fpr is a recall
        words = words[: words.index("at", 1)]
    is_negated = "neg" in words or {"negative", "likelihood"} <= set(words)
    for word in reversed(words):
        if _is(_FALLING, word):
            return is_negated
        if _is(_RISING, word):
            return not is_negated
    return True if any(_is(_VAGUELY_RISING, word) for word in words) else None


def _words(metric: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", metric)  # valLoss, but not mAP or IoU
    return re.findall(r"[a-z0-9]+", spaced.lower().replace("io_u", "iou"))  # Keras writes mean_io_u


def _is(kind: re.Pattern[str], word: str) -> bool:
    return bool(kind.fullmatch(word) or kind.fullmatch(word.rstrip("0123456789")))


def _column_order(metric: str) -> tuple[bool, bool, bool, str]:
    """Validation before training; in each the loss first, and last what measures no quality."""
    return not is_held_out(metric), not _is_the_loss(metric), higher_is_better(metric) is None, metric


def is_held_out(metric: str) -> bool:
    """Whether it is of validation or test data."""
    return not _HELD_OUT.isdisjoint(_words(metric))


def _is_the_loss(metric: str) -> bool:
    return [word for word in _words(metric) if word not in _HELD_OUT | {"train"}] == ["loss"]


def _has_value(job: JobStatus, metric: str) -> bool:
    return math.isfinite(job.metrics.get(metric, math.nan))


def _missing(metric: str, names: list[str]) -> str:
    problem = f'No job has a metric "{metric[:100]}".'
    if not names:
        return f"{problem} They have reported none, or are another user's."
    more = ", and more" if len(names) > _LISTED_METRICS else ""
    return f"{problem} They have: {', '.join(sorted(names[:_LISTED_METRICS]))}{more}."


def _summary(jobs: list[JobStatus], metric: str, rises: bool | None, best: JobStatus | None) -> str:
    sentences = [f"By {metric}, {'highest' if rises else 'lowest'} first."]
    if rises is None:
        sentences.append("Its name does not tell which is better, so choose highest or lowest.")
    elif best:
        so_far = "" if all(job.ended for job in jobs) else " so far"
        sentences.append(f"Job {best.id} is the best{so_far}.")
    else:
        sentences.append("No job has succeeded with a finite value.")
    if best and not all(job.state == "succeeded" and _has_value(job, metric) for job in jobs):
        sentences.append("Jobs that have not succeeded, or have no finite value, come after the others.")
    return " ".join(sentences)
