import pytest

from elastrain import InvalidInputError, Submission
from elastrain.base import images, mounts


def read(**keys):
    return Submission.read(None, {"command": "true"} | keys).describe()


def test_a_job_file_gives_an_image_and_mounts(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "command: ls\nimage: a/b:1.10\nmounts: [/srv//my data/:ro, /scratch:rw]\n"
    )
    job = Submission.read(tmp_path / "job.yaml").describe()
    assert (job["image"], job["mounts"]) == ("a/b:1.10", ["/srv/my data", "/scratch:rw"])


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"image": "dir:/var/lib"}, "not an image's name"),
        ({"image": "--privileged"}, "not an image's name"),
        ({"image": "Upper"}, "not an image's name"),
        ({"image": "a" * 400 + "!"}, "not an image's name"),
        ({"image": "a", "requirements": "r.txt"}, "leave out requirements"),
        ({"image": "a", "env": {"a.b": 1}}, "cannot be set in an image"),
        ({"mounts": ["data"]}, "absolute path"),
        ({"mounts": ["/"]}, "absolute path"),
        ({"mounts": ["/srv/../etc"]}, "without `..`"),
        ({"mounts": ["/srv:/data"]}, "PATH or PATH:rw"),
        ({"mounts": ["/srv", "/srv/out:rw"]}, "/srv/out is part of /srv"),
        ({"mounts": [f"/{n}" for n in range(33)]}, "up to 32"),
    ],
)
def test_what_is_refused(keys, problem):
    with pytest.raises(InvalidInputError, match=problem):
        read(**keys)


@pytest.mark.parametrize(
    ("name", "in_full"),
    [
        ("python:3.12", "docker.io/library/python:3.12"),
        ("pytorch/pytorch", "docker.io/pytorch/pytorch"),
        ("dir:tag", "docker.io/library/dir:tag"),
        ("localhost/own", "localhost/own"),
        ("registry:5000/own:1", "registry:5000/own:1"),
    ],
)
def test_a_name_means_what_it_does_to_docker(name, in_full):
    assert images.is_valid(name) and images.in_full(name) == in_full


def test_a_folder_allows_those_inside_it_and_writing_only_if_marked():
    asked = ["/srv/a/b", "/srv/ab", "/srv/a:rw", "/scratch/me:rw", "/scratch", "/srv"]
    assert mounts.not_allowed(asked, ["/srv/a", "/scratch:rw"]) == ["/srv/ab", "/srv/a:rw", "/srv"]
