import os

import pytest

from elastrain import InvalidInputError
from elastrain.files import upload
from elastrain.files.upload import select_upload


def make(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


def test_ignore_files_work_as_in_git_and_what_they_leave_out_is_said(tmp_path):
    make(
        tmp_path,
        {
            ".gitignore": "*.csv\r\nruns/\r\n\\\r\n",
            ".elastrainignore": "!labels.csv\nnotes.md",
            "sub/.gitignore": "/own",
        },
    )
    make(
        tmp_path,
        dict.fromkeys(
            ["train.py", "big.csv", "labels.csv", "notes.md", "runs/1", "own", "sub/own", "sub/x.csv"], ""
        ),
    )
    make(tmp_path, dict.fromkeys([".git/HEAD", ".venv/bin/python", "env/pyvenv.cfg", "home/login.json"], ""))

    selected = select_upload(tmp_path)

    assert {path for path in selected.listing.files if "ignore" not in path} == {
        "train.py",
        "labels.csv",
        "own",
    }
    assert sorted(selected.ignored) == ["big.csv", "notes.md", "runs/", "sub/own", "sub/x.csv"]
    assert "big.csv" in selected.remarks()[0]


def test_inner_links_are_kept_and_the_others_are_named(tmp_path):
    make(tmp_path, {"data/a": ""})
    links = {
        "here": ".",
        "sibling": "data/a",
        "absolute": tmp_path / "data",
        "nothing": "gone",
        "out": "..",
        "loop": "loop",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")

    listing = select_upload(tmp_path).listing

    kept = {entry.path: entry.link_target for entry in listing.entries if entry.link_target}
    assert kept == {"here": ".", "sibling": "data/a", "absolute": "data"}
    assert listing.unusable == {
        "nothing": "a link to nothing",
        "loop": "a link to nothing",
        "out": "a link out of the folder",
        "pipe": "not a file",
    }


def test_too_large_a_folder_is_refused_and_its_largest_paths_are_named(tmp_path):
    make(tmp_path, {"train.py": "", "data/huge": ""})
    os.truncate(tmp_path / "data/huge", 2 * upload.MAX_UPLOAD_BYTES)
    with pytest.raises(InvalidInputError, match=r"The largest: data \(2GiB\)"):
        select_upload(tmp_path)
