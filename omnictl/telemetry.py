"""Traces and metrics through OpenTelemetry, which is neither needed nor imported unless something asks for them.

They go to the host process's provider, else to the OTLP endpoint in OTEL_*, else nowhere.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from omnictl.errors import Error

_log = logging.getLogger("omnictl")
_EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}


def show_log() -> None:
    """Prints omnictl's own log on stderr, in a process that omnictl's command line has started."""
    if not _log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        _log.addHandler(handler)
        _log.setLevel(logging.INFO)
        _log.propagate = False


class _Signal:
    """Finds the provider of one of OpenTelemetry's signals: traces or metrics."""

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
        """Starts a provider that exports by OTLP, and returns its tracer or meter.

        The provider stays private: the global one can be set only once, and the engine may want to.
        """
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


def settings() -> dict[str, str]:
    """This process's OTEL_* variables, for `adopt` in a process that may not inherit them, such as a Ray actor."""
    return {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}


def adopt(given: Mapping[str, str]) -> None:
    """Takes another process's `settings`, unless this one has its own. Call it before this process's first span."""
    for name, value in given.items():
        os.environ.setdefault(name, value)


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


_TRACES = _Signal("TRACES", "opentelemetry.trace", "tracer")
_METRICS = _Signal("METRICS", "opentelemetry.metrics", "meter")


# Spans, and the W3C `traceparent` that carries a trace to another process

_NOTHING = contextlib.nullcontext()


def span(name: str, **attributes: object) -> AbstractContextManager[None]:
    """A child of the current span. The name and each attribute get the prefix "omnictl."; None is left out."""
    tracer = _TRACES.source()
    return _NOTHING if tracer is None else _span(tracer, name, attributes)


def served(name: str, traceparent: str, **attributes: object) -> AbstractContextManager[None]:
    """A span for work that another process asked for."""
    tracer = _TRACES.source()
    return _NOTHING if tracer is None else _span(tracer, name, attributes, traceparent)


def elapsed(name: str, traceparent: str, seconds: float, **attributes: object) -> None:
    """A span that ends now, for a stretch that no one call covers."""
    if (tracer := _TRACES.source()) is not None:
        parent = _propagator().extract({"traceparent": traceparent})
        start = time.time_ns() - int(seconds * 1e9)
        tracer.start_span(f"omnictl.{name}", parent, attributes=_prefixed(attributes), start_time=start).end()


def carried() -> str:
    """The current span as a `traceparent`, or ""."""
    if _TRACES.source() is None:
        return ""
    carrier: dict[str, str] = {}
    _propagator().inject(carrier)
    return carrier.get("traceparent", "")


def _prefixed(attributes: Mapping[str, object]) -> dict[str, Any]:
    return {f"omnictl.{key}": value for key, value in attributes.items() if value is not None}


def _propagator() -> Any:
    """A propagator of trace context alone. The global one would also forward the host's baggage."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


@contextlib.contextmanager
def _span(tracer: Any, name: str, attributes: Mapping[str, object], parent: str | None = None) -> Iterator[None]:
    from opentelemetry.trace import SpanKind, StatusCode

    with tracer.start_as_current_span(
        f"omnictl.{name}",
        context=_propagator().extract({"traceparent": parent}) if parent else None,
        kind=SpanKind.INTERNAL if parent is None else SpanKind.SERVER,
        attributes=_prefixed(attributes),
        record_exception=False,
        set_status_on_exception=False,
    ) as current:
        try:
            yield
        except Exception as exception:  # only the reason: a message can quote a caller's data
            reason = exception.reason.name if isinstance(exception, Error) else type(exception).__name__
            current.set_attribute("error.type", reason)
            current.set_status(StatusCode.ERROR, reason)
            raise


# The metrics, each about one replica

#: Each metric's kind, unit and description.
INSTRUMENTS = {
    "version": ("gauge", "{version}", "The version of a replica's weights"),
    "lag": ("gauge", "{version}", "How many versions a replica is behind the newest in its fleet"),
    "adapter_version": ("gauge", "{version}", "The version of each adapter of a replica"),
    "adapter_lag": ("gauge", "{version}", "How many versions each adapter of a replica is behind its fleet's"),
    "ready": ("gauge", "1", "Whether a replica answers requests"),
    "bytes": ("counter", "By", "The size of the updates that a replica applied"),
    "pause": ("histogram", "s", "How long an update kept a replica's gate closed"),
    "failures": ("counter", "{update}", "Updates that a replica took on and did not apply"),
}
PAUSE_BUCKETS = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0]

_lock = threading.Lock()
_made: dict[tuple[Any, str], Any] = {}
#: Each series' level or sum, with a histogram's cumulative counts, by its metric and its attributes. A gauge that is
#: merely set would vanish after one export, so OpenTelemetry observes these too.
Series = dict[tuple[tuple[str, object], ...], tuple[float, list[int]]]
_series: dict[str, Series] = {name: {} for name in INSTRUMENTS}


def record(name: str, value: float, replica: str, **attributes: object) -> None:
    """Sets a gauge, adds to a counter or records in a histogram."""
    kind = INSTRUMENTS[name][0]
    meter = _METRICS.source()
    attributes = {"replica": replica, **attributes}
    with _lock:
        total, counts = _series[name].get(tuple(attributes.items()), (0, [0] * (len(PAUSE_BUCKETS) + 1)))
        if kind == "histogram":
            counts = [count + (value <= bound) for count, bound in zip(counts, [*PAUSE_BUCKETS, math.inf], strict=True)]
        _series[name][tuple(attributes.items())] = value if kind == "gauge" else total + value, counts
        if meter is not None and (meter, name) not in _made:
            _made[meter, name] = _make(meter, name)
    if meter is not None and kind != "gauge":
        instrument = _made[meter, name]
        (instrument.add if kind == "counter" else instrument.record)(value, _prefixed(attributes))


def set_for_adapters(name: str, levels: Mapping[str, float], replica: str) -> None:
    """Sets a gauge for each of a replica's adapters, and ends it for those that are gone."""
    for adapter, level in levels.items():
        record(name, level, replica, adapter=adapter)
    with _lock:
        for key in [key for key in _series[name] if key[0] == ("replica", replica) and key[1][1] not in levels]:
            del _series[name][key]


def recorded() -> dict[str, Series]:
    with _lock:
        return {name: dict(series) for name, series in _series.items() if series}


def forget(replica: str, *names: str) -> None:
    """Ends these gauges of a replica, with any further attributes."""
    with _lock:
        for name in names:
            _series[name] = {key: value for key, value in _series[name].items() if ("replica", replica) not in key}


def _make(meter: Any, name: str) -> Any:
    kind, unit, text = INSTRUMENTS[name]
    if kind == "gauge":
        return meter.create_observable_gauge(f"omnictl.{name}", [functools.partial(_observe, name)], unit, text)
    if kind == "counter":
        return meter.create_counter(f"omnictl.{name}", unit, text)
    return meter.create_histogram(f"omnictl.{name}", unit, text, explicit_bucket_boundaries_advisory=PAUSE_BUCKETS)


def _observe(name: str, _options: object) -> list[Any]:
    from opentelemetry.metrics import Observation

    return [Observation(value, _prefixed(dict(key))) for key, (value, _) in recorded().get(name, {}).items()]
