"""Jobs that take the outputs of others."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import elastrain
from tests.support.cluster import log_of, running, succeeded
from tests.support.tools import ROOT

MAKE = "mkdir out; echo weights > out/model; ln -s model out/latest; echo notes > notes"


def scoring(loss):
    return f"""echo '{{"val_loss": {loss}}}' >> $ELASTRAIN_METRICS_FILE"""


def test_a_users_job_reads_a_file_a_folder_or_everything_and_can_change_none(cluster):
    user, _ = cluster.new_user()
    first = cluster.submit(MAKE, user, name="maker")
    inputs = {"model": "job:maker/out/latest", "out": f"job:{first.id}/out/", "all": first}
    writes = (
        "! (echo x >> model) 2>&- && ! touch out/new 2>&- && ! chmod +w model 2>&- && ! rm all/notes 2>&-"
    )
    second = cluster.submit(f"cat model out/latest all/notes && {writes}", user, inputs=inputs)

    status = succeeded(second)

    assert log_of(second) == "weights\nweights\nnotes\n"
    assert (status.spec["after"], status.provenance.inputs["model"]["jobs"]) == ([first.id], [first.id])
    assert second.download_outputs(cluster.workdir / "outputs") == []


def test_nobody_takes_another_users_outputs(cluster):
    owner, other = cluster.new_user()[0], cluster.new_user()[0]
    sweep = owner.submit_sweep({"n": [1]}, "echo {n} > private", workdir=cluster.workdir)
    (job,) = sweep.wait()
    for client in (other, cluster.admin):
        for source in (f"job:{job.id}", f"job:{job.id}/missing", f"best:{sweep.id}", f"all:{sweep.id}"):
            with pytest.raises(elastrain.PermissionDeniedError, match="belongs to"):
                cluster.submit("true", client, inputs={"x": source})


def test_a_wrong_input_is_refused_at_once_or_fails_its_job_by_name(cluster):
    (cluster.workdir / "data").touch()
    first = cluster.submit(MAKE)
    succeeded(first)
    for inputs, cause in [
        ({"x": f"job:{first.id}/out/modle"}, "It has: notes, out/model"),
        ({"x": f"job:{first.id}/../1"}, "leads out of"),
        ({"../x": f"job:{first.id}"}, "cannot be an input's name"),
        ({"data": f"job:{first.id}"}, "has its own data"),
        ({"x": "job:99999999"}, "there is no job 99999999"),
        ({"x": "41"}, "is not a source"),
    ]:
        with pytest.raises(elastrain.InvalidInputError, match=cause):
            cluster.submit("true", inputs=inputs)

    running(blocker := cluster.submit("sleep 600", gpus=4))
    early = cluster.submit("true", inputs={"x": f"job:{cluster.submit(MAKE).id}/nothing"})
    blocker.cancel()
    assert re.search('inputs: x: job .* has no output "nothing"', early.wait().reason)


def test_later_stages_name_the_one_that_failed(cluster):
    first = cluster.submit("exit 3", name="prepare")
    second = cluster.submit("true", inputs={"x": first})
    third = cluster.submit("true", inputs={"x": second})

    assert f"job {first.id}, which ended as failed" in second.wait().reason
    assert f"began with job {first.id} (prepare)" in third.wait().reason


def test_the_best_of_a_sweep_is_never_a_failure_or_a_nan_and_all_needs_every_job(cluster):
    line = f"{scoring('{loss}')}; echo {{loss}} > model; test {{loss}} != 0.1"
    sweep = cluster.admin.submit_sweep({"loss": ["NaN", 0.1, 0.5, 0.3]}, line, workdir=cluster.workdir)
    best = cluster.submit("cat model", inputs={"model": f"best:{sweep.id}/model"})
    every = cluster.submit("true", inputs={"models": f"all:{sweep.id}"})

    succeeded(best)

    assert log_of(best) == "0.3\n"
    assert f"job {sweep.jobs()[1].id}, which ended as failed" in every.wait().reason
    assert best.rerun().status().spec["inputs"] == {"model": f"job:{sweep.jobs()[3].id}/model"}


def test_outputs_are_not_cleaned_while_a_job_needs_them(cluster):
    succeeded(first := cluster.submit(MAKE))
    taker = cluster.submit("true", inputs={"x": first}, gpu_types="H100")

    with pytest.raises(elastrain.ConflictError, match=f"an input of job {taker.id}"):
        first.clean()
    taker.cancel()

    assert first.clean().files_expired
    with pytest.raises(elastrain.InvalidInputError, match="have been deleted"):
        cluster.submit("true", inputs={"x": first})


@pytest.mark.slow
def test_the_example(cluster):
    env = cluster.env | {"PATH": f"{Path(sys.executable).parent}:{cluster.env['PATH']}"}
    said = subprocess.check_output([ROOT / "examples/pipeline/run.sh"], env=env, text=True)
    assert float(re.search(r"Test accuracy: (\S+)", said)[1]) > 0.9
