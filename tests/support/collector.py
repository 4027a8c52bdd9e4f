"""A small receiver of OTLP traces, over HTTP and over gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc


class Span(NamedTuple):
    service: str
    name: str
    trace_id: str


class Collector:
    def __init__(self, http_port=0):
        self.spans = []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                if self.path == "/v1/traces":
                    collector.Export(pb.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.end_headers()

            def log_message(self, *arguments):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", http_port), Handler)
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.endpoints = {
            "http/protobuf": f"http://127.0.0.1:{self._http.server_port}",
            "grpc": f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}",
        }

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=[0.05], daemon=True).start()
        self._grpc.start()
        return self

    def __exit__(self, *exception):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0).wait()

    def Export(self, request, context):
        for batch in request.resource_spans:
            (name,) = [a.value.string_value for a in batch.resource.attributes if a.key == "service.name"]
            service, spans = name.removeprefix("elastrain-"), (s for x in batch.scope_spans for s in x.spans)
            self.spans += [Span(service, span.name, span.trace_id.hex()) for span in spans]
        return pb.ExportTraceServiceResponse()
