"""The HTTP routes, without a browser."""

import asyncio
import base64
import http.client
import json
import os
import ssl
import subprocess
from collections import defaultdict
from contextlib import closing, nullcontext
from unittest.mock import AsyncMock
from urllib.parse import urlencode

import pytest

from elastrain.base.blobs.listing import digest_of
from elastrain.base.errors import AuthenticationError, ElastrainError, PermissionDeniedError
from elastrain.v1 import job_service_pb2
from elastrain_job_manager.dashboard import gateway, routes
from elastrain_job_manager.dashboard.server import serving_dashboard
from tests.services.job_manager.dashboard.visiting import call, fetch
from tests.support.cluster import succeeded
from tests.support.tools import require


def test_only_the_page_is_open_without_a_persons_token(cluster, address):
    statuses = defaultdict(set)
    for route in routes.ROUTES:
        if route.open_to == routes.ANYONE:
            reply = fetch(address, route.path)
            assert reply.status == 200
            assert "default-src 'none'" in reply.headers["Content-Security-Policy"]
        else:
            for token in ("", "wrong\xff", cluster.token("join")):
                body = {routes.DOWNLOAD: urlencode({"token": token}), routes.METRICS: None}.get(route, "{}")
                headers = {"Authorization": f"Bearer {token}"}
                statuses[token].add(fetch(address, route.path, body, headers).status)

    assert list(statuses.values()) == [{401}, {401}, {403}]
    assert call(address, cluster.token("service"), "SchedulingService/GetSnapshot").status == 404
    assert fetch(address, "/../routes.py").status == 404


def test_a_stranger_gets_no_curve_log_file_or_command_of_a_job(cluster, address):
    (owner, token), (_, stranger) = cluster.new_user(), cluster.new_user()
    job = cluster.submit("echo '<p>confidential' | tee page.html", owner, name="public-name")
    succeeded(job)
    name = f"jobs/{job.id}"

    def download(token, path="page.html"):
        return fetch(address, "/download", urlencode({"token": token, "job": job.id, "path": path}))

    for method in ("HistoryService/GetCurves", "JobService/ReadLog", "JobService/CancelJob"):
        assert call(address, stranger, method, name=name).status == 403
    assert download(stranger).status == 403
    assert call(address, stranger, "HistoryService/SearchJobs", query="confidential").json["jobs"] == []
    found = call(address, stranger, "HistoryService/SearchJobs", query="PUBLIC-name")
    assert [each["id"] for each in found.json["jobs"]] == [job.id]
    assert b"confidential" not in found.body

    log = call(address, token, "JobService/ReadLog", name=name).body.splitlines()
    assert b"".join(base64.b64decode(json.loads(line)["data"]) for line in log) == b"<p>confidential\n"
    file = download(token)
    assert file.body == b"<p>confidential\n"
    assert file.headers["Content-Type"] == "application/octet-stream"
    assert file.headers["Content-Disposition"] == "attachment; filename*=UTF-8''page.html"
    assert download(token, "../../signing-key").status == 404


def test_a_jobs_code_is_a_tar_with_what_the_command_fetches_and_only_for_its_owner(
    cluster, address, tmp_path
):
    (owner, token), (_, stranger) = cluster.new_user(), cluster.new_user()
    files = {"same": b"twice", "deep/same": b"twice", "empty": b"", "large": os.urandom(2**21 + 1)}
    files |= {os.fsdecode(b"caf\xe9" + b"x" * 200): b"odd", "run.sh": b"true"}
    (cluster.workdir / "deep/hollow").mkdir(parents=True)
    for name, content in files.items():
        (cluster.workdir / name).write_bytes(content)
    (cluster.workdir / "run.sh").chmod(0o755)
    (cluster.workdir / "link").symlink_to("deep/same")
    succeeded(job := cluster.submit("rm same", owner))

    def download(token):
        return fetch(address, "/download", urlencode({"token": token, "job": job.id, "code": "true"}))

    def tree(root):
        return {
            str(each.relative_to(root)): (
                each.lstat().st_mode & 0o170700,
                each.is_file() and each.read_bytes(),
            )
            for each in root.rglob("*")
        }

    subprocess.run(["tar", "-x", "-C", tmp_path], input=download(token).body, check=True)
    job.download_code(tmp_path / "by-command")
    assert tree(tmp_path / f"job-{job.id}-code") == tree(tmp_path / "by-command") == tree(cluster.workdir)
    assert [download(each).status for each in (stranger, cluster.token("admin"))] == [403, 403]
    job.clean()
    assert "deleted" in download(token).json["error"]["message"]


def test_a_damaged_file_does_not_pass_for_a_download(cluster, address):
    succeeded(job := cluster.submit("printf whole > small; head -c 3000000 /dev/zero > large"))
    for content in (b"whole", bytes(3_000_000)):
        (cluster.home / f"cluster/blobs/jobs/{job.id}" / digest_of(content)).write_bytes(b"!" + content[1:])

    def download(path):
        form = {"token": cluster.token("admin"), "job": job.id, "path": path}
        return fetch(address, "/download", urlencode(form))

    assert "is damaged" in download("small").json["error"]["message"]
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        download("large")


def test_a_followed_log_ends_when_its_token_is_revoked(cluster, address):
    user, token = cluster.new_user()
    job = cluster.submit("echo begun; sleep 600", user)
    request = json.dumps({"name": f"jobs/{job.id}", "follow": True})
    with closing(http.client.HTTPConnection(address, timeout=60)) as connection:
        connection.request("POST", "/api/JobService/ReadLog", request, {"Authorization": f"Bearer {token}"})
        replies = connection.getresponse()
        assert base64.b64decode(json.loads(replies.readline())["data"]) == b"begun\n"

        cluster.admin.revoke_user(user.whoami().name)

        assert json.loads(replies.read())["error"]["code"] == "UNAUTHENTICATED"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://{address}"}, 200),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "https://proxy.invalid", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_a_request_from_another_origin_is_refused_even_with_a_token(cluster, address, headers, status):
    headers = {name: value.format(address=address) for name, value in headers.items()}
    assert call(address, cluster.token("admin"), "ClusterService/GetCluster", headers).status == status


@pytest.mark.parametrize(
    ("method", "body", "status", "cause"),
    [
        ("JobService/GetJob", b"name=1", 400, "not a JSON object"),
        ("JobService/GetJob", b'{"nmae": "jobs/1"}', 400, "nmae"),
        ("JobService/GetJob", b'{"name": "\xff"}', 400, "utf-8"),
        ("JobService/GetJob", b'{"name": ' + b"[" * 100_000, 400, "recursion"),
        ("JobService/GetJob", b" " * (gateway.MAX_BODY_BYTES + 1), 413, "size"),
        ("JobService/ReadLog", b'{"name": "jobs/999999"}', 404, "no job 999999"),
        ("HistoryService/GetUsage", b"{}", 400, "boundaries"),
        ("HistoryService/GetTimeline", b'{"startTime": "9000-01-01T00:00:00Z"}', 400, "start_time"),
        ("HistoryService/SearchJobs", b'{"state": 77}', 400, "state"),
        ("HistoryService/SearchJobs", b'{"user": "\\u0000"}', 400, "user"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_told_the_cause(cluster, address, method, body, status, cause):
    reply = fetch(address, f"/api/{method}", body, {"Authorization": f"Bearer {cluster.token('admin')}"})
    assert (reply.status, cause in reply.body.decode()) == (status, True)


class Failing:
    """A JobService whose calls go wrong."""

    def __getattr__(self, method):
        return AsyncMock(side_effect=KeyError("another user's data"))

    async def ReadLog(self, request, caller):
        yield job_service_pb2.ReadLogResponse(data=b"abc")
        raise KeyError("another user's data")


def served(visit, metrics=None, tls=None):
    async def scenario():
        apis = {job_service_pb2: Failing()}
        async with serving_dashboard("127.0.0.1:0", apis, AsyncMock(), tls, metrics, nullcontext) as port:
            return await asyncio.to_thread(visit, f"127.0.0.1:{port}")

    return asyncio.run(scenario())


def test_a_fault_is_reported_without_its_text_even_inside_a_stream():
    single, streamed = served(
        lambda at: [call(at, "", f"JobService/{each}") for each in ("GetJob", "ReadLog")]
    )

    first, last = map(json.loads, streamed.body.splitlines())
    assert (single.status, first["data"], last) == (500, "YWJj", single.json)
    assert b"another user" not in single.body


def test_metrics_are_served_over_tls_to_the_right_token(tmp_path):
    async def metrics(token):
        if token != "right":
            raise (PermissionDeniedError if token else AuthenticationError)("No.")
        return b"jobs 3\n"

    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    flags = "req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require("openssl"), *flags.split(), "-keyout", key, "-out", certificate], check=True)
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(certificate, key)
    client = ssl.create_default_context(cafile=certificate)

    def scrape(address):
        headers = [{"Authorization": f"Bearer {token}"} for token in ("", "other", "right")]
        return [fetch(address, "/metrics", headers=each, tls=client) for each in headers]

    replies = served(scrape, metrics, server)
    assert [reply.status for reply in replies] == [401, 403, 200]
    assert replies[-1].body == b"jobs 3\n"


def test_a_port_that_is_taken_is_named(address):
    with pytest.raises(ElastrainError, match=f"cannot listen on {address}"):
        asyncio.run(serving_dashboard(address, {}, None, None, None, nullcontext).__aenter__())
