import pytest

import elastrain
from elastrain.base import home
from elastrain.base.blobs.listing import digest_of
from elastrain.base.blobs.transfer import Blobs
from elastrain.v1 import job_service_pb2
from elastrain.v1.folder_pb2 import FolderEntry
from tests.support.cluster import running


def test_the_sdk_finds_the_login_and_runs_a_job(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("ELASTRAIN_HOME", str(cluster.home))
    (cluster.workdir / "in.txt").write_text("hello")

    with elastrain.Client() as client:
        job = client.submit(
            command="tr a-z A-Z < in.txt | tee out.txt", workdir=cluster.workdir, workers="1..4"
        )
        status = job.wait()
        assert (status.state, status.exit_code) == ("succeeded", 0)
        assert b"".join(job.logs()) == b"HELLO"
        assert [path.read_text() for path in job.download_outputs(tmp_path / "out")] == ["HELLO"]


def test_errors_are_typed(cluster):
    job = cluster.submit("sleep 600")
    running(job)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.01)
    job.cancel()
    with pytest.raises(elastrain.ConflictError, match="already ended"):
        job.resume()
    with pytest.raises(elastrain.NotFoundError):
        cluster.admin.job(10**9).status()
    with pytest.raises(elastrain.InvalidInputError, match="Did you mean workers"):
        cluster.submit("ls", worker=2)
    with pytest.raises(elastrain.AuthenticationError):
        cluster.client("wrong").jobs()


def test_pages_cover_every_job_once(cluster):
    client, _ = cluster.new_user(quota=0)
    ids = [cluster.submit("ls", client).id for _ in range(5)]
    name = client.whoami().name
    request = job_service_pb2.ListJobsRequest(user=name, page_size=2)

    pages = [
        [job.id for job in page.jobs]
        for page in client._session.pages(client._session.jobs.ListJobs, request)
    ]

    assert pages == [[ids[4], ids[3]], [ids[2], ids[1]], [ids[0]]]


def test_a_saved_token_is_never_sent_to_another_address(monkeypatch):
    home.save_login(home.Login("127.0.0.1:1", "secret"))
    monkeypatch.setenv("ELASTRAIN_ADDRESS", "127.0.0.1:2")
    with pytest.raises(elastrain.AuthenticationError, match="Set ELASTRAIN_TOKEN"):
        elastrain.Client()


@pytest.mark.parametrize(
    "entries",
    [
        [{"path": "../escaped", "digest": digest_of(b"x")}],
        [{"path": "../escaped"}],
        [{"path": "link", "link_target": ".."}],
        [{"path": "a", "link_target": "."}, {"path": "a/b", "link_target": "../escaped"}],
        [{"path": "existing/escaped", "digest": digest_of(b"x")}],
    ],
)
def test_unpacking_never_leaves_its_folder(cluster, tmp_path, entries):
    blobs = Blobs(cluster.admin._session.connection, "users/me")
    blobs.send({digest_of(b"x"): b"x"})
    (tmp_path / "root").mkdir()
    (tmp_path / "root/existing").symlink_to(tmp_path)

    with pytest.raises(elastrain.ElastrainError, match="leads out of"):
        blobs.unpack([FolderEntry(**entry) for entry in entries], tmp_path / "root")

    assert not (tmp_path / "escaped").exists()


def test_a_damaged_blob_is_refused_and_can_be_sent_again(cluster):
    blobs, content = Blobs(cluster.admin._session.connection, "users/me"), b"precious"
    blobs.send({digest_of(content): content})
    (cluster.home / "cluster/blobs/users/admin" / digest_of(content)).write_bytes(b"precions")

    with pytest.raises(elastrain.ElastrainError, match="damaged"):
        blobs.read(digest_of(content))
    blobs.send({digest_of(content): content})

    assert blobs.read(digest_of(content)) == content
