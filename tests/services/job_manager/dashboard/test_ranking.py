"""The one ranking that `compare` and the sweep's page share."""

import itertools
import math

import pytest

from elastrain.base.errors import InvalidInputError
from elastrain.base.job_status import job_status
from elastrain.base.ranking import higher_is_better, rank
from elastrain.v1.job_pb2 import Job

RISING = """
    accuracy val_sparse_top_k_categorical_accuracy val_auc_1 precision recall_2 f1_score fbeta_score
    r2_score val_score mean_io_u val_binary_io_u mIoU mAP50 val/acc1 top5 valAUC cosine_similarity
    true_negatives dice_coef sensitivity_at_specificity recall_at_fpr psnr rougeL bleu4 episode_reward
    neg_log_loss log_likelihood loss_head_accuracy pearson_correlation exact_match
"""
FALLING = """
    loss val_loss Loss/val valLoss score_loss val_accuracy_head_loss dice_loss val_score_mae mse rmse mape
    mean_absolute_percentage_error top5_error false_positives false_negatives brier_score fid_score
    perplexity kl_divergence binary_crossentropy squared_hinge mlogloss wer negative_log_likelihood
    reward_loss
"""


def job(job_id, state="succeeded", **metrics):
    return job_status(Job(id=str(job_id), state=f"STATE_{state.upper()}", metrics=metrics))


def order(ranking):
    return [int(each.id) for each in ranking.jobs]


@pytest.mark.parametrize(
    ("names", "expected"),
    [(RISING, True), (FALLING, False), ("learning_rate previous grad_accum 損失", None)],
)
def test_a_metrics_name_tells_its_direction(names, expected):
    assert [name for name in names.split() if higher_is_better(name) is not expected] == []


def test_the_default_is_val_loss_and_validation_fills_the_first_columns():
    names = ["accuracy", "auc", "learning_rate", "loss", "precision", "val_accuracy", "val_auc"]
    others = dict.fromkeys(names, 0.5)
    ranking = rank([job(1, **others, val_loss=0.9), job(2, **others, val_loss=0.1)])

    assert (order(ranking), ranking.by, ranking.best.id) == ([2, 1], "val_loss", "2")
    assert ranking.metrics[:5] == ["val_loss", "val_accuracy", "val_auc", "loss", "accuracy"]
    assert ranking.summary == "By val_loss, lowest first. Job 2 is the best."


def test_a_trainers_eval_loss_ranks_before_its_training_loss():
    ranking = rank([job(1, loss=0.1, eval_loss=0.9), job(2, loss=0.2, eval_loss=0.3)])
    assert (order(ranking), ranking.by) == ([2, 1], "eval_loss")


def test_without_a_loss_the_most_telling_metric_ranks():
    ranking = rank([job(1, epoch=1, val_score=0.2), job(2, epoch=9, val_score=0.7)])
    assert (order(ranking), ranking.by, ranking.highest_first) == ([2, 1], "val_score", True)


@pytest.mark.parametrize("highest_first", [False, True])
def test_only_a_job_that_succeeded_with_a_finite_value_wins(highest_first):
    good = 9 if highest_first else -9
    jobs = [
        job(1, loss=math.nan),
        job(2, loss=good * math.inf),
        job(3, other=1),
        job(4, "failed", loss=good),
        job(5, "running", loss=good),
        job(6, loss=0),
    ]
    for shuffled in itertools.islice(itertools.permutations(jobs), 0, None, 37):
        ranking = rank(shuffled, "loss", highest_first)
        assert (order(ranking), ranking.best.id) == ([6, 5, 4, 1, 2, 3], "6")
    assert "best so far" in ranking.summary
    assert rank(jobs[:5], "loss", highest_first).best is None


@pytest.mark.parametrize("by", ["loss", "accuracy"])
def test_ties_go_to_the_earlier_job(by):
    assert order(rank([job(each, **{by: 1}) for each in (10, 9, 11)], by)) == [9, 10, 11]


def test_no_job_wins_while_the_direction_is_unknown():
    jobs = [job(1, gamma=2), job(2, gamma=1)]
    assert "does not tell" in rank(jobs).summary
    assert (order(rank(jobs)), rank(jobs).best) == ([2, 1], None)
    assert rank(jobs, highest_first=True).best.id == "1"


def test_a_metric_that_no_job_has_is_an_error():
    with pytest.raises(InvalidInputError, match="They have: loss"):
        rank([job(1, loss=1)], "val_loss")
    with pytest.raises(InvalidInputError, match="reported none"):
        rank([job(1)], "val_loss")
    assert (rank([job(1)]).by, rank([job(1)]).best) == (None, None)
