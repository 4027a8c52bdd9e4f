from dataclasses import fields
from pathlib import Path

import pytest
import typer

from elastrain_cluster.flags.node import NodeFlags, takes_node_flags

EVERY_FLAG = (
    "--slots 0 --slot-memory 1GiB --cpus 0 --name one --host 192.0.2.1 --grace 5s --memory 8GiB "
    "--no-isolate-users --inherit-env A*,B --inherit-env C --share data --hide keys --containers none "
    "--allow-mount /srv/corpora:rw --trusted-network"
)


def read(words):
    app, found = typer.Typer(), []

    @app.command()
    @takes_node_flags
    def command(node: NodeFlags):
        found.append(node)

    app(list(words), standalone_mode=False)
    return found[0]


@pytest.mark.parametrize("line", ["", "--isolate-users", EVERY_FLAG])
def test_a_detached_cluster_gets_the_same_node_although_it_runs_elsewhere(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = read(line.split())
    options, words = given.options(), list(given.words())
    monkeypatch.chdir("/")

    assert read(words).options() == options


def test_each_flag_is_read():
    given = read(EVERY_FLAG.split())

    assert [each.name for each in fields(given) if getattr(given, each.name) == each.default] == []
    assert (given.options().inherit_env, given.options().shared) == (["A*", "B", "C"], [Path.cwd() / "data"])
