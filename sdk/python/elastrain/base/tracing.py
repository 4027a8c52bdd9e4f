"""OpenTelemetry spans, set up from the standard OTEL_* variables.

Tracing is off unless they name an exporter or an endpoint, and OpenTelemetry is then never imported. Its own
setup from the variables is private, and makes one provider for a whole process.
"""

import functools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

_EXPORT_TIMEOUT_SECONDS = 2  # the default of 10 would hold up every command while a collector is down

_traceparent: ContextVar[str] = ContextVar("traceparent", default="")


def current_traceparent() -> str:
    """The W3C context of the innermost span, or "" outside any."""
    return _traceparent.get()


def same_trace(one: str, other: str) -> bool:
    return one.split("-")[1:2] == other.split("-")[1:2]


@contextmanager
def span(
    service: str, name: str, parent: str = "", began_ns: int | None = None, /, **attributes: str | int
) -> Iterator[None]:
    """A span under `parent`, or else under the current one. With tracing off, it only passes context on."""
    traceparent = parent or current_traceparent()
    if not _exporter_names():
        with _current(traceparent):
            yield
        return
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()
    context = propagator.extract({"traceparent": traceparent})
    tracer = _provider(service).get_tracer("elastrain")
    with tracer.start_as_current_span(name, context, attributes=attributes, start_time=began_ns):
        carrier: dict[str, str] = {}
        propagator.inject(carrier)
        with _current(carrier.get("traceparent", "")):
            yield


@contextmanager
def continued_span(service: str, name: str, parent: str, **attributes: str | int) -> Iterator[None]:
    """A span only where there is a trace to continue, so that polls and timers start none."""
    if parent:
        with span(service, name, parent, **attributes):
            yield
    else:
        yield


@contextmanager
def _current(traceparent: str) -> Iterator[None]:
    token = _traceparent.set(traceparent)
    try:
        yield
    finally:
        _traceparent.reset(token)


@functools.cache
def _provider(service: str) -> "TracerProvider":
    # One provider for each service, since the embedded cluster runs all of them in one process.
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = {"service.name": f"elastrain-{service}", "elastrain.service": service}
    provider = TracerProvider(resource=Resource.create(ours).merge(OTELResourceDetector().detect()))
    delay = None if os.getenv("OTEL_BSP_SCHEDULE_DELAY") else 500
    # Services share no exporter, since Zipkin's gives a whole batch the service of its first span.
    for exporter in filter(None, map(_exporter, _exporter_names())):
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=delay))
    _spare_the_global_generator()
    return provider


@functools.cache
def _exporter_names() -> list[str]:
    has_endpoint = os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    asked = os.getenv("OTEL_TRACES_EXPORTER", "").strip() or ("otlp" if has_endpoint else "")
    names = {name.strip().lower() for name in asked.split(",")} - {"", "none"}
    if not names or os.getenv("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    try:
        import opentelemetry.sdk.trace  # noqa: F401
    except ImportError:
        log.warning("Tracing is off, since the client was installed without its `tracing` extra.")
        return []
    return sorted(names)


def _spare_the_global_generator() -> None:
    """OpenTelemetry draws its ids, and its waits between retries, from `random`, which a script may seed.

    So each run of a script that submits jobs would make the same ids, and its draws would depend on tracing.
    """
    import random

    for name, module in list(sys.modules.items()):
        if name.startswith("opentelemetry.") and vars(module).get("random") is random:
            vars(module)["random"] = random.SystemRandom()


def _exporter(name: str) -> "SpanExporter | None":
    """Any that is installed, which reads its own variables. OpenTelemetry wants a wrong one ignored."""
    from importlib.metadata import entry_points

    protocol = os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    otlp = "otlp_proto_grpc" if (protocol or "").strip().lower() == "grpc" else "otlp_proto_http"
    registered = {"otlp": otlp, "zipkin": "zipkin_json"}.get(name, name)
    options: dict[str, object] = {}
    if name == "console":
        options["out"] = sys.stderr  # programs read a command's stdout
    elif name in ("otlp", "zipkin") and not any(
        os.getenv(f"OTEL_EXPORTER_{name.upper()}{signal}_TIMEOUT") for signal in ("", "_TRACES")
    ):
        options["timeout"] = _EXPORT_TIMEOUT_SECONDS
    try:
        (entry,) = entry_points(group="opentelemetry_traces_exporter", name=registered)
    except ValueError:
        log.warning('OTEL_TRACES_EXPORTER: "%s" is ignored, since no such exporter is installed.', name)
        return None
    try:
        return cast("SpanExporter", entry.load()(**options))
    except Exception as error:  # no setting of the traces is worth a failed command
        log.warning('OTEL_TRACES_EXPORTER: "%s" is ignored, since it cannot start: %s', name, error)
        return None
