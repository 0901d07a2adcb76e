"""Where telemetry goes: to the host process's provider, else to the OTLP endpoint in OTEL_*, else nowhere."""

from __future__ import annotations

import importlib
import logging
import os
import sys
import threading
from typing import Any

_log = logging.getLogger("omnictl")
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}


class Signal:
    """Traces or metrics."""

    def __init__(self, name: str, api: str, kind: str) -> None:
        self._name, self._api = name, api
        self._get_provider, self._get_source = f"get_{kind}_provider", f"get_{kind}"
        self._lock = threading.Lock()
        self._host: Any = None
        self._own: Any = None
        self._looked = False

    def source(self) -> Any:
        """A tracer or a meter, or None. The host may set its provider at any time, and is followed from then on."""
        if self._host is None and (get := getattr(sys.modules.get(self._api), self._get_provider, None)):
            provider = get()
            if not any(word in type(provider).__name__ for word in ("Proxy", "NoOp")):
                self._host = getattr(provider, self._get_source)("omnictl")
        if self._host is not None:
            return self._host
        if not self._looked:
            with self._lock:
                if not self._looked:
                    self._own = self._start() if self._asked_for() else None
                    self._looked = True
        return self._own

    def _option(self, name: str) -> str | None:
        return os.environ.get(f"OTEL_EXPORTER_OTLP_{self._name}_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")

    def _asked_for(self) -> bool:
        if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
            return False
        exporters = os.environ.get(f"OTEL_{self._name}_EXPORTER")
        return "otlp" in exporters.lower() if exporters else bool(self._option("ENDPOINT"))

    def _start(self) -> Any:
        """The provider stays private: the global one can be set only once, and the engine may want to."""
        protocol = self._option("PROTOCOL") or "grpc"
        try:
            if protocol not in _EXPORTERS:
                raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
            package = f"opentelemetry.exporter.otlp.proto.{_EXPORTERS[protocol]}"
            provider = _tracer_provider(package) if self._name == "TRACES" else _meter_provider(package)
            return getattr(provider, self._get_source)("omnictl")
        except Exception as exception:  # no reason to stop a training run
            cause = "install omnictl's `otel` extra" if isinstance(exception, ImportError) else exception
            _log.warning("omnictl sends no %s, though OTEL_* asks for them: %s", self._name.lower(), cause)
            return None


def _resource() -> Any:
    from opentelemetry.sdk.resources import Resource

    named = str(Resource.create().attributes["service.name"])
    return Resource.create({"service.name": "omnictl"} if named.startswith("unknown_service") else {})


def _tracer_provider(package: str) -> Any:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    exporter = importlib.import_module(f"{package}.trace_exporter").OTLPSpanExporter()
    provider = TracerProvider(resource=_resource())
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _meter_provider(package: str) -> Any:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader

    exporter = importlib.import_module(f"{package}.metric_exporter").OTLPMetricExporter()
    return MeterProvider([PeriodicExportingMetricReader(exporter)], _resource())


TRACES = Signal("TRACES", "opentelemetry.trace", "tracer")
METRICS = Signal("METRICS", "opentelemetry.metrics", "meter")
