"""An OTLP receiver on loopback, over gRPC and over HTTP."""

import dataclasses
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces


@dataclasses.dataclass
class Span:
    service: str
    name: str
    attributes: dict
    message: object


def _plain(attributes):
    return {attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value")) for attribute in attributes}


class Collector:
    def __init__(self):
        self.spans = []
        #: The last point of each series, by its metric's name and its attributes.
        self.points = {}
        #: Everything that arrived, as it arrived.
        self.received = []
        self._grpc = grpc.server(ThreadPoolExecutor(4))
        for package, take in ((traces, self._traces), (metrics, self._metrics)):
            [service] = package.DESCRIPTOR.services_by_name.values()
            export = grpc.unary_unary_rpc_method_handler(lambda data, _context, take=take: take(data))
            self._grpc.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(service.full_name, {"Export": export})]
            )
        self.grpc_endpoint = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        routes = {"/v1/traces": self._traces, "/v1/metrics": self._metrics}

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                routes[self.path](self.rfile.read(int(self.headers["Content-Length"])))
                self.send_response(200)
                self.end_headers()

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()
        self._http.server_close()

    def paths(self, root):
        """Each span of `root`'s trace under the names that lead to it, such as "trainer:update/trainer:commit"."""
        spans, found = list(self.spans), []

        def visit(span, above):
            found.append((path := f"{above}{span.service}:{span.name.removeprefix('omnictl.')}", span))
            for child in spans:
                ids = child.message.trace_id, child.message.parent_span_id
                if ids == (span.message.trace_id, span.message.span_id):
                    visit(child, f"{path}/")

        visit(root, "")
        return found

    def point(self, name, **attributes):
        wanted = {(f"omnictl.{key}", value) for key, value in attributes.items()}
        points = self.points.copy().items()
        return next((point for (metric, has), point in points if metric == f"omnictl.{name}" and wanted <= has), None)

    def _traces(self, data):
        self.received.append(data)
        for group in traces.ExportTraceServiceRequest.FromString(data).resource_spans:
            service = _plain(group.resource.attributes)["service.name"]
            spans = [span for scope in group.scope_spans for span in scope.spans]
            self.spans += [Span(service, span.name, _plain(span.attributes), span) for span in spans]
        return b""

    def _metrics(self, data):
        self.received.append(data)
        for group in metrics.ExportMetricsServiceRequest.FromString(data).resource_metrics:
            for metric in (metric for scope in group.scope_metrics for metric in scope.metrics):
                for point in getattr(metric, metric.WhichOneof("data")).data_points:
                    self.points[metric.name, frozenset(_plain(point.attributes).items())] = point
        return b""
