"""Spans, and the W3C `traceparent` that carries a trace to another process."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

from omnictl.errors import Error
from omnictl.telemetry.providers import TRACES

_NOTHING = contextlib.nullcontext()


def span(name: str, **attributes: object) -> AbstractContextManager[None]:
    """A child of the current span. The name and each attribute get the prefix "omnictl."; None is left out."""
    tracer = TRACES.source()
    return _NOTHING if tracer is None else _span(tracer, name, attributes)


def served(name: str, traceparent: str, **attributes: object) -> AbstractContextManager[None]:
    """A span for work that another process asked for."""
    tracer = TRACES.source()
    return _NOTHING if tracer is None else _span(tracer, name, attributes, traceparent)


def elapsed(name: str, traceparent: str, seconds: float, **attributes: object) -> None:
    """A span that ends now, for a stretch that no one call covers."""
    if (tracer := TRACES.source()) is not None:
        parent, start = _propagator().extract({"traceparent": traceparent}), time.time_ns() - int(seconds * 1e9)
        tracer.start_span(f"omnictl.{name}", parent, attributes=prefixed(attributes), start_time=start).end()


def carried() -> str:
    """The current span as a `traceparent`, or ""."""
    if TRACES.source() is None:
        return ""
    carrier: dict[str, str] = {}
    _propagator().inject(carrier)
    return carrier.get("traceparent", "")


def prefixed(attributes: Mapping[str, object]) -> dict[str, Any]:
    return {f"omnictl.{key}": value for key, value in attributes.items() if value is not None}


def _propagator() -> Any:
    """Not the global one, which would also forward the host's baggage."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator()


@contextlib.contextmanager
def _span(tracer: Any, name: str, attributes: Mapping[str, object], parent: str | None = None) -> Iterator[None]:
    from opentelemetry.trace import SpanKind, StatusCode

    with tracer.start_as_current_span(
        f"omnictl.{name}",
        context=_propagator().extract({"traceparent": parent}) if parent else None,
        kind=SpanKind.INTERNAL if parent is None else SpanKind.SERVER,
        attributes=prefixed(attributes),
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
