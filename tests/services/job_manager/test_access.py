"""No call works without the right token, and no user reaches another's things."""

import importlib
import threading
import urllib.request
from contextlib import closing
from urllib.parse import urlencode

import pytest
from google.protobuf.message_factory import GetMessageClass

import elastrain
from elastrain.base.blobs.transfer import Blobs
from elastrain.base.rpc.connection import Connection
from elastrain.v1 import job_pb2, job_service_pb2, worker_service_pb2
from elastrain.v1.node_service_pb2 import RegisterNodeRequest
from elastrain.v1.node_service_pb2_grpc import NodeServiceStub
from elastrain.v1.worker_service_pb2_grpc import WorkerServiceStub
from elastrain_cluster.local.cluster import running_cluster
from elastrain_job_manager.auth.access import Access
from elastrain_job_manager.dashboard import routes
from elastrain_kit.cluster_tokens import ensure_tokens, kept_secret
from tests.support.cluster import log_of, running
from tests.support.tools import ROOT
from tests.support.waiting import wait_for

ELSEWHERE = {
    "GpuExpanderService": "gpu-expander",
    "MemoryControllerService": "mem-controller",
    "PlannerService": "planner",
}
METHODS = [
    method
    for proto in sorted((ROOT / "protos/elastrain/v1").glob("*.proto"))
    for service in importlib.import_module(
        f"elastrain.v1.{proto.stem}_pb2"
    ).DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
PEOPLE = "user admin"
# Who may make each call. A call or a route that is missing here fails the test below.
OPEN_TO = {
    "JobService": {
        PEOPLE: "CreateJob CreateSweep CancelSweep GetJob ListJobs WaitJob CancelJob PauseJob ResumeJob "
        "ResizeJob PrioritizeJob ReadLog GetOutputs GetCheckpoint CleanJob ListEvents "
        "CreateSearch GetSweep RerunJob TagJob CancelUserJobs"
    },
    "HistoryService": {
        PEOPLE: "GetCurves GetTimeline GetUsage GetOverview SearchJobs RankSweep GetSizeLimit "
        "ListMetricRows CompareCurves CompareJobs"
    },
    "ClusterService": {
        PEOPLE: "GetCluster ListNodes ListUsers",
        "admin": "DrainNode UndrainNode RemoveNode GetJoinToken CreateUser UpdateUser RevokeUser",
    },
    "BlobService": {"user admin node worker": "FindMissingBlobs WriteBlobs ReadBlobs"},
    "NodeService": {
        "join": "RegisterNode",
        "node": "WaitAssignments ReportWorker AppendLog ReportSamples "
        "ReportLibraries AppendMetrics GetInputs",
    },
    "TunnelService": {PEOPLE: "OpenTunnel GetStacks ReadEventFiles CreateNotebookLink"},
    "NodeTunnelService": {"node": "ListenForCalls AnswerCall ReportIdleness"},
    "WorkerService": {"worker": "GetGroup ReportProgress CreateCheckpoint DeclineToJoin HoldJob"},
    "SchedulingService": {"service": "GetSnapshot ApplyPlan AnnounceQuote"},
    "LeaseService": {
        "user admin service": "ListWaitingJobs",
        "admin": "CreateAppliedPlan CancelAppliedPlan",
        "admin service": "GetAppliedPlan ListAppliedPlans",
        "service": "PollAppliedPlans UpdateAppliedPlan",
    },
    "GpuExpanderService": {"service": "PreviewPlan"},
    "MemoryControllerService": {"service": "ComputeGrants"},
    "PlannerService": {"service": "PlanLeases"},
}
CALLERS = {
    f"elastrain.v1.{service}.{name}": set(kinds.split())
    for service, rules in OPEN_TO.items()
    for kinds, names in rules.items()
    for name in names.split()
}
REFUSALS = (elastrain.AuthenticationError, elastrain.PermissionDeniedError)


@pytest.fixture(scope="module")
def addresses(_shared_cluster):
    return running_cluster(_shared_cluster.home / "cluster").services


def error_of(method, addresses, token):
    service = method.containing_service
    stubs = importlib.import_module(service.file.name.removesuffix(".proto").replace("/", ".") + "_pb2_grpc")
    request = GetMessageClass(method.input_type)()
    with closing(Connection(addresses[ELSEWHERE.get(service.name, "job-manager")], token)) as connection:
        call = getattr(getattr(stubs, f"{service.name}Stub")(connection.channel), method.name)
        hanging_up = threading.Timer(5, connection.close)
        try:
            reply = call(iter([request]) if method.client_streaming else request)
            if method.name == "ListenForCalls":  # it never ends by itself
                hanging_up.start()
            if method.server_streaming:
                list(reply)
        except elastrain.ElastrainError as error:
            return type(error)
        finally:
            hanging_up.cancel()
    return None


def token_of_worker(cluster, job):
    """Of the newest job. Only its node has the token, so this makes it as the job manager did."""
    wait_for(lambda: log_of(job))
    state = cluster.home / "cluster"
    worker_id = max(int(folder.name.rpartition("-")[2]) for folder in (state / "node/workers").iterdir())
    return Access(None, ensure_tokens(state), kept_secret(state / "signing-key"), None).worker_token(
        worker_id
    )


@pytest.mark.parametrize("token", ["", "wrong", "worker:1:0", "node:local:0"])
def test_no_call_works_without_a_token(addresses, token):
    assert len(METHODS) > 30
    assert {error_of(method, addresses, token) for method in METHODS} == {elastrain.AuthenticationError}


def status_of(route, url, token):
    body, headers = b"{}", {"Content-Type": "application/json", "Authorization": f"Bearer {token}"}
    if route.path == "/download":
        body, headers = urlencode({"token": token, "job": "999999", "path": "x"}).encode(), {}
    request = urllib.request.Request(url + route.path[1:], body if route.method == "POST" else None, headers)
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status
    except urllib.error.HTTPError as error:
        return error.code


def test_each_kind_of_token_opens_only_its_own_calls_and_routes(machine):
    machine.up("--slots", "1", "--no-nats")
    cluster, addresses = machine, running_cluster(machine.home / "cluster").services
    job = cluster.submit("echo up; sleep 600")
    with closing(Connection(cluster.address, cluster.token("join"))) as joining:
        node = NodeServiceStub(joining.channel).RegisterNode(RegisterNodeRequest(node={"id": "bare"}))
    tokens = {kind: cluster.token(kind) for kind in ("admin", "join", "service")}
    tokens |= {"none": "", "user": cluster.new_user()[1], "node": node.token}
    tokens["worker"] = token_of_worker(cluster, job)
    url = cluster.admin.dashboard_url()

    callers = {
        method.full_name: {
            kind for kind, token in tokens.items() if error_of(method, addresses, token) not in REFUSALS
        }
        for method in sorted(METHODS, key=lambda method: method.name == "HoldJob")  # which ends the worker
    }
    visitors = {
        route.path: {kind for kind, token in tokens.items() if status_of(route, url, token) not in (401, 403)}
        for route in routes.ROUTES
    }

    assert callers == CALLERS
    assert visitors == {
        **{path: set(tokens) for path in [*routes.PAGE_FILES, "/healthz"]},
        **{path: CALLERS[method.full_name] for path, method in routes.CALLS.items()},
        "/metrics": {"user", "admin", "service"},
        "/download": {"user", "admin"},
    }


def test_a_user_sees_that_anothers_job_exists_and_nothing_of_what_it_does(cluster, tmp_path):
    (alice, _), (bob, bobs_token) = cluster.new_user(), cluster.new_user()
    (cluster.workdir / "code.py").write_text("open('out', 'w').write('hush'); raise Exception('hush')")
    job = cluster.submit("python code.py # hush", alice, env={"KEY": "hush"})
    assert "hush" in job.wait().reason
    as_bob = bob.job(job.id)

    seen = [
        cluster.cli(*command, env={"ELASTRAIN_TOKEN": bobs_token}).stdout
        for command in (["jobs", "--json"], ["status", job.id], ["events"])
    ]
    assert as_bob.status().state == "failed"
    assert "hush" not in "".join(seen)
    for action in (
        as_bob.cancel,
        as_bob.pause,
        as_bob.resume,
        lambda: as_bob.resize(1),
        lambda: list(as_bob.logs()),
        lambda: as_bob.download_outputs(tmp_path),
    ):
        with pytest.raises(elastrain.PermissionDeniedError):
            action()


def test_knowing_a_digest_gives_no_access(cluster):
    (alice, _), (bob, _) = cluster.new_user(), cluster.new_user()
    job = cluster.submit("echo up | tee out; sleep 600", alice)
    running(job)  # so that Bob's worker is the newer one
    upload = alice._session.jobs.GetJob(
        job_service_pb2.GetJobRequest(name=f"jobs/{job.id}")
    ).spec.workdir_digest
    bobs_worker = Connection(
        cluster.address, token_of_worker(cluster, cluster.submit("echo up; sleep 600", bob, env={"A": 1}))
    )
    stranger, _ = cluster.new_user()
    name = alice.whoami().name

    for connection in (stranger._session.connection, bobs_worker):
        for parent in (f"users/{name}", f"users/me/../{name}", f"jobs/{job.id}"):
            with pytest.raises(elastrain.PermissionDeniedError):
                Blobs(connection, parent).read(upload)
    with pytest.raises(elastrain.NotFoundError):
        spec = job_pb2.JobSpec(shell_command="cat *", workdir_digest=upload)
        stranger._session.jobs.CreateJob(job_service_pb2.CreateJobRequest(job=job_pb2.Job(spec=spec)))
    with pytest.raises(elastrain.InvalidInputError):
        Blobs(stranger._session.connection, "users/me").read(f"../{name}/{upload}")
    bobs_worker.close()


def test_a_worker_that_is_gone_can_write_nothing(cluster):
    job = cluster.submit("echo up; sleep 600")
    running(job)
    with closing(Connection(cluster.address, token_of_worker(cluster, job))) as connection:
        report = WorkerServiceStub(connection.channel).ReportProgress
        report(worker_service_pb2.ReportProgressRequest(step=3))
        job.pause(force=True)
        with pytest.raises(elastrain.AuthenticationError):
            report(worker_service_pb2.ReportProgressRequest(step=4))
    assert job.status().step == 3
