"""Traces, read back from a real Jaeger and from a receiver of OTLP."""

import json
import random
import subprocess
import sys
import urllib.request

import pytest

from tests.support.cluster import succeeded, until
from tests.support.collector import Collector
from tests.support.gate import copy_scripts
from tests.support.tools import free_port, is_listening, require
from tests.support.waiting import wait_for

ONE_SPAN = """
import sys
from elastrain.base import tracing
with tracing.span("client", "submit"):
    print(tracing.current_traceparent(), "opentelemetry" in sys.modules)
"""


SEEDED = """
import atexit, random
random.seed(0)
atexit.register(lambda: print(random.random()))  # after the last try to export
"""


def one_span(env, before=""):
    return subprocess.run([sys.executable, "-c", before + ONE_SPAN], env=env, capture_output=True, text=True)


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_the_standard_variables_send_spans_by_otlp(protocol, machine):
    with Collector() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints[protocol], "no_proxy": "127.0.0.1"}
        printed = one_span(machine.env | env | {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol}).stdout

    assert collector.spans == [("client", "submit", printed.split("-")[1])]


def test_tracing_draws_nothing_from_a_jobs_generator_even_while_its_collector_is_down(machine):
    down = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{free_port()}", "no_proxy": "127.0.0.1"}

    _, is_on, next_draw = one_span(machine.env | down, SEEDED).stdout.split()

    assert (is_on, float(next_draw)) == ("True", random.Random(0).random())


def test_tracing_is_off_by_default_and_an_unknown_exporter_is_named(machine):
    assert one_span(machine.env).stdout.split() == ["False"]
    assert "is ignored" in one_span(machine.env | {"OTEL_TRACES_EXPORTER": "jaeger"}).stderr


def test_exporters_can_be_listed_in_any_case_and_the_service_can_be_named(machine):
    with Collector() as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoints["http/protobuf"], "no_proxy": "127.0.0.1"}
        env |= {"OTEL_TRACES_EXPORTER": "OTLP, console,unknown", "OTEL_SERVICE_NAME": "lab"}
        result = one_span(machine.env | env)

    assert collector.spans == [("lab", "submit", result.stdout.split("-")[1])]
    assert '"name": "submit"' in result.stderr


@pytest.fixture
def jaeger(machine):
    """A function that returns, for each span of the client's one trace, the path from its root to it."""
    flags = [
        "admin.http.host-port", "collector.grpc-server.host-port", "collector.http-server.host-port",
        "collector.zipkin.host-port", "http-server.host-port", "processor.jaeger-binary.server-host-port",
        "processor.jaeger-compact.server-host-port", "processor.zipkin-compact.server-host-port",
        "query.grpc-server.host-port", "query.http-server.host-port",
    ]  # fmt: skip
    ports = {flag: free_port() for flag in flags}
    machine.start(
        "jaeger", require("jaeger-all-in-one"), *(f"--{f}=127.0.0.1:{port}" for f, port in ports.items())
    )
    wait_for(lambda: is_listening(ports["query.http-server.host-port"]))
    machine.env |= {
        "OTEL_TRACES_EXPORTER": "zipkin",
        "OTEL_EXPORTER_ZIPKIN_ENDPOINT": f"http://127.0.0.1:{ports['collector.zipkin.host-port']}/api/v2/spans",
    }

    def paths():
        url = f"http://127.0.0.1:{ports['query.http-server.host-port']}/api/traces?service=elastrain-client"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            if not (traces := json.load(reply)["data"]):
                return []
        (trace,) = traces
        spans = {span["spanID"]: span for span in sorted(trace["spans"], key=lambda span: span["startTime"])}

        def path_to(span):
            service = trace["processes"][span["processID"]]["serviceName"].removeprefix("elastrain-")
            parent = next((spans.get(each["spanID"]) for each in span["references"]), None)
            return [*(path_to(parent) if parent else []), f"{service}: {span['operationName']}"]

        return [path_to(span) for span in spans.values()]

    return paths


def test_spans_of_two_services_in_one_process_keep_their_own_service(machine, jaeger):
    two = ONE_SPAN + '    with tracing.span("worker", "start"):\n        pass\n'
    subprocess.run([sys.executable, "-c", two], env=machine.env, check=True)

    assert wait_for(lambda: jaeger()[1:]) == [["client: submit", "worker: start"]]


@pytest.mark.slow
def test_one_trace_in_jaeger_follows_a_job_through_every_part_and_a_resize(machine, jaeger):
    machine.serve("gpu-expander", "mem-controller", interval="1h")
    machine.join("one", "--slots", "2")
    copy_scripts(machine)
    wait_for(lambda: machine.admin.cluster().unpublished_events == 0)
    (gate := machine.folder / "gate").write_text("1")
    flags = ["--logical-workers", "2", "--env", f"GATE={gate}"]

    job = machine.admin.job(machine.cli("submit", *flags, "--", "python", "small.py").stdout.strip())
    until(job, lambda status: status.step == 1)
    job.resize(2)
    until(job, lambda status: [worker.state for worker in status.standby_workers] == ["ready"])
    with gate.open("a") as file:
        file.write("000")
    succeeded(job)

    def paths_to(end, count=1):
        def found():
            paths = [path for path in jaeger() if path[-1] == end and path[0] == "client: submit"]
            return len(paths) >= count and paths

        return wait_for(found, describe=lambda: "\n".join(dict.fromkeys(map(" > ".join, jaeger()))))

    def through(event):
        return [
            "client: submit",
            "job-manager: CreateJob",
            f"job-manager: publish {event}",
            f"gpu-expander: handle {event}",
        ]

    for start in ("node: start worker", "worker: start"):
        assert paths_to(start, 2) == [
            [*through("job_submitted"), "job-manager: ApplyPlan", start],
            [*through("job_changed"), "job-manager: ApplyPlan", start],
        ]
    assert [*through("job_submitted"), "mem-controller: ComputeGrants"] in paths_to(
        "mem-controller: ComputeGrants"
    )
    assert paths_to("worker: fit")
    assert paths_to("job-manager: publish job_resized")
