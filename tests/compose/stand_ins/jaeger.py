"""Jaeger 1.31, which conda-forge has, takes no OTLP. This runs it, and hands it OTLP's spans as Zipkin's."""

import json
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

ZIPKIN = "127.0.0.1:9411"


def as_zipkins(request):
    for batch in request.resource_spans:
        (service,) = [a.value.string_value for a in batch.resource.attributes if a.key == "service.name"]
        for span in (span for scope in batch.scope_spans for span in scope.spans):
            yield {
                "traceId": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "name": span.name,
                "timestamp": span.start_time_unix_nano // 1000,
                "duration": max((span.end_time_unix_nano - span.start_time_unix_nano) // 1000, 1),
                "localEndpoint": {"serviceName": service},
            } | ({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {})


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/v1/traces":
            return self.send_error(404)
        spans = json.dumps(list(as_zipkins(ExportTraceServiceRequest.FromString(body)))).encode()
        headers = {"Content-Type": "application/json"}
        urllib.request.urlopen(
            urllib.request.Request(f"http://{ZIPKIN}/api/v2/spans", spans, headers)
        ).close()
        self.send_response(200)
        self.end_headers()


if __name__ == "__main__":
    jaeger = subprocess.Popen(["jaeger-all-in-one", f"--collector.zipkin.host-port={ZIPKIN}", *sys.argv[1:]])
    signal.signal(signal.SIGTERM, lambda *_: jaeger.terminate())
    host, port = os.environ["COLLECTOR_OTLP_HTTP_HOST_PORT"].split(":")
    threading.Thread(
        target=ThreadingHTTPServer((host, int(port)), Receiver).serve_forever, daemon=True
    ).start()
    sys.exit(jaeger.wait())
