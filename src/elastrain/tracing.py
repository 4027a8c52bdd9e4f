"""OpenTelemetry spans, set up from the standard OTEL_* variables.

Tracing is off unless they name an exporter or an endpoint, and OpenTelemetry is then never imported.
"""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from elastrain.errors import InvalidInputError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

_EXPORT_TIMEOUT_SECONDS = 2  # the default of 10 would hold up every command while a collector is down

_traceparent: ContextVar[str] = ContextVar("traceparent", default="")


def current_traceparent() -> str:
    """The W3C context of the innermost span, or "" outside any."""
    return _traceparent.get()


def same_trace(one: str, other: str) -> bool:
    return one.split("-")[1:2] == other.split("-")[1:2]


@contextmanager
def span(service: str, name: str, parent: str = "", **attributes: str | int) -> Iterator[None]:
    """A span under `parent`, or else under the current one. With tracing off, it only passes context on."""
    traceparent = parent or current_traceparent()
    if _processor() is None:
        with _current(traceparent):
            yield
        return
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator = TraceContextTextMapPropagator()
    context = propagator.extract({"traceparent": traceparent})
    with (
        _provider(service).get_tracer("elastrain").start_as_current_span(name, context, attributes=attributes)
    ):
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
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

    provider = TracerProvider(resource=Resource.create({"service.name": f"elastrain-{service}"}))
    processor = _processor()
    assert processor is not None
    provider.add_span_processor(processor)
    return provider


@functools.cache
def _processor() -> "SpanProcessor | None":
    has_endpoint = os.getenv("OTEL_EXPORTER_OTLP_ENDPOINT") or os.getenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    kind = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if kind == "none" or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    processor = BatchSpanProcessor(_exporter(kind), schedule_delay_millis=500)
    _spare_the_global_generator()
    return processor


def _spare_the_global_generator() -> None:
    """OpenTelemetry draws its ids, and its waits between retries, from `random`, which a job has seeded.

    So a job's workers would all make the same span ids, and its own draws would depend on tracing.
    """
    import random

    for name, module in list(sys.modules.items()):
        if name.startswith("opentelemetry.") and vars(module).get("random") is random:
            vars(module)["random"] = random.SystemRandom()


def _exporter(kind: str) -> "SpanExporter":
    if kind == "zipkin":
        from opentelemetry.exporter.zipkin.json import ZipkinExporter

        return ZipkinExporter(timeout=_EXPORT_TIMEOUT_SECONDS)
    if kind != "otlp":
        raise InvalidInputError(f'OTEL_TRACES_EXPORTER is "{kind}". Set it to otlp, zipkin or none.')
    if (
        os.getenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.getenv("OTEL_EXPORTER_OTLP_PROTOCOL")
    ) == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(timeout=_EXPORT_TIMEOUT_SECONDS)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(timeout=_EXPORT_TIMEOUT_SECONDS)
