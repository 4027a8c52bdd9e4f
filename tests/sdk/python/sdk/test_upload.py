import json
import os
import random
import re
import subprocess

import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from hypothesis import given
from hypothesis import strategies as st

from elastrain import InvalidInputError
from elastrain.base.blobs.listing import in_entry, on_disk
from elastrain.sdk.files import upload
from elastrain.sdk.files.upload import select_upload
from elastrain.v1.folder_pb2 import FolderEntry
from tests.support.tools import require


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


def git(folder, *arguments):
    settings = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.run(["git", *settings, *arguments], cwd=folder, check=True, capture_output=True).stdout


def sent(folder):
    return {on_disk(path) for path in select_upload(folder).listing.files if "ignore" not in path}


def kept_by_git(folder):
    listed = git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    return {path for path in os.fsdecode(listed).split("\0") if path and "ignore" not in path}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    require("git")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    git(tmp_path, "init", "repository")
    return tmp_path / "repository"


def random_rule(draw):
    names = ["a", "b", "data", "x.py", "*", "**", "*.py", "*.txt", "k*", "?", "[ab]", "[!a]*", "d*a", "A"]
    odd = ["\\#c", "#c", "s p", "s\\ p ", "[", "\\", "!", "/", "é*", "[[:alpha:]]", "x.py\r", "\\!"]
    body = draw.choice(odd) if draw.random() < 0.1 else "/".join(draw.choices(names, k=draw.randint(1, 3)))
    return draw.choice(["", "", "!"]) + draw.choice(["", "", "/"]) + body + draw.choice(["", "", "/"])


def test_generated_rules_leave_out_what_git_does(repository):
    folders = ["", "a/", "a/b/", "a/data/", "a/b/data/", "data/", "data/a/", "data/a/b/"]
    names = ["x.py", "keep.txt", "c", "#c", "s p", "é.txt", "!"]
    make(repository, {folder + name: "" for folder in folders for name in names})
    git(repository, "add", "a/b/data/c", "data/keep.txt")
    places = [".gitignore", "a/.gitignore", "a/b/.gitignore", ".git/info/exclude", "../settings/git/ignore"]
    draw, outcomes = random.Random(0), set()
    chosen = [["*", "!*/", "!*.py"], ["data/**", "!data/keep.txt"], ["data/", "!data/x.py"], ["/*", "!/a"]]
    for number in range(int(os.getenv("RULE_SETS", "120"))):
        rules = {place: [random_rule(draw) for _ in range(draw.randint(0, 4))] for place in places}
        if number < len(chosen):
            rules = {place: chosen[number] if place == ".gitignore" else [] for place in places}
        make(repository, {place: "\n".join(lines) for place, lines in rules.items()})
        assert sent(repository) == kept_by_git(repository), rules
        outcomes.add(frozenset(kept_by_git(repository)))
        if (of_git := kept_by_git(repository / "a")) != {"b/data/c"}:  # or else `a` itself may be ignored
            assert sent(repository / "a") == of_git, rules
    assert len(outcomes) > 50


def test_a_subfolder_and_a_worktree_obey_their_repository(repository):
    make(repository, {".gitignore": "*.pem\n/sub/top\nscratch/", ".git/info/exclude": "mine"})
    git(repository, "add", ".")
    git(repository, "commit", "-m", "first")
    git(repository, "worktree", "add", "../tree")
    for top in (repository, repository.parent / "tree"):
        make(
            top,
            {f"{folder}/{name}": "" for folder in ("sub", "scratch") for name in ("a.pem", "mine", "top")},
        )
        assert sent(top / "sub") == set()
        assert sent(top / "scratch") == {"top"}  # to submit an ignored folder is to ask for it


def test_a_file_can_be_taken_back_from_a_folder_that_git_ignores(tmp_path):
    make(tmp_path, {".gitignore": "data/\nruns", ".elastrainignore": "!data/a.csv\n!runs/*/best"})
    make(tmp_path, dict.fromkeys(["data/a.csv", "data/b.csv", "runs/1/best", "runs/1/last"], ""))
    assert sent(tmp_path) == {"data/a.csv", "runs/1/best"}


def test_keys_are_left_out_and_named_unless_a_line_asks_for_them(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    pem, ssh = (
        key.private_bytes(Encoding.PEM, form, NoEncryption()).decode()
        for form in (PrivateFormat.PKCS8, PrivateFormat.OpenSSH)
    )
    secret = {".env": "A=1", "app/.env.local": "", "tls.pem": pem, "app/deploy": ssh, ".aws/credentials": ""}
    secret["account.json"] = json.dumps({"private_key": pem})
    harmless = {".env.example": "", "ca.pem": "-----BEGIN CERTIFICATE-----", "read.py": pem.split("\n")[0]}
    make(tmp_path, secret | harmless | {".elastrainignore": "!*\n!app/\n!app/**"})

    assert sent(tmp_path) == set(harmless)
    assert all(path.removesuffix("credentials") in select_upload(tmp_path).remarks()[0] for path in secret)

    make(tmp_path, {".elastrainignore": "!.env\n!*.pem\n!.aws/"})
    assert sent(tmp_path) == {*harmless, ".env", "tls.pem", ".aws/credentials"}


def test_inner_links_are_kept_and_what_holds_no_data_is_named(tmp_path):
    make(tmp_path, {"data/a": ""})
    links = {
        "here": ".",
        "sibling": "data/a",
        "absolute": tmp_path / "data",
        "nothing": "gone",
        "loop": "loop",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe")

    selected = select_upload(tmp_path)

    kept = {entry.path: entry.link_target for entry in selected.listing.entries if entry.link_target}
    assert kept == {"here": ".", "sibling": "data/a", "absolute": "data"}
    assert (sorted(selected.broken_links), selected.listing.special) == (["loop", "nothing"], ["pipe"])


@pytest.mark.parametrize(
    ("target", "gets"),
    [("../../far/b.csv", {"data/b"}), ("../../far", {"data/b/b.csv", "data/b/c"}), ("../raw/r", {"data/b"})],
)
def test_a_link_to_what_is_not_sent_is_refused_with_two_lines_that_both_work(tmp_path, target, gets):
    make(tmp_path, {"far/b.csv": "1", "far/.env": "", "farther": "2", "job/raw/r": "", "job/data/a": ""})
    make(tmp_path, {"job/.gitignore": "raw/"})
    (tmp_path / "far/c").symlink_to("../farther")
    (tmp_path / "job/data/b").symlink_to(target)
    with pytest.raises(InvalidInputError, match="data/b is a link to") as refusal:
        select_upload(tmp_path / "job")

    for line, expected in zip(re.findall("`(.*?)`", str(refusal.value)), [gets, set()], strict=True):
        make(tmp_path, {"job/.elastrainignore": line})
        assert sent(tmp_path / "job") == {"data/a", *expected}


@pytest.mark.parametrize("target", ["..", "../only-on-the-nodes", "../home/login.json"])
def test_a_link_that_cannot_be_followed_is_refused_even_if_asked_for(tmp_path, target):
    make(tmp_path, {"job/.elastrainignore": "!link", "home/login.json": ""})
    (tmp_path / "job/link").symlink_to(target)
    with pytest.raises(InvalidInputError, match="write `link` to leave it out"):
        select_upload(tmp_path / "job")


@given(st.binary(min_size=1) | st.text("a\uef80\uefe9é").map(str.encode))
def test_every_name_travels_as_its_bytes(name):
    entry = FolderEntry(path=in_entry(os.fsdecode(name)))
    assert os.fsencode(on_disk(entry.path)) == name


def test_one_byte_past_the_limit_is_said_to_be_one_byte(tmp_path):
    (tmp_path / "data").touch()
    os.truncate(tmp_path / "data", upload.MAX_UPLOAD_BYTES + 1)
    with pytest.raises(InvalidInputError, match="holds 1B more than the limit of 1GiB"):
        select_upload(tmp_path)


def test_too_large_a_folder_is_refused_and_its_largest_paths_are_named(tmp_path):
    make(tmp_path, {"train.py": "", "data/huge": ""})
    os.truncate(tmp_path / "data/huge", 2 * upload.MAX_UPLOAD_BYTES)
    with pytest.raises(InvalidInputError, match=r"The largest: data \(2GiB\)"):
        select_upload(tmp_path)
