"""The metrics, each about one replica."""

from __future__ import annotations

import functools
import threading
from typing import Any

from omnictl.telemetry.providers import METRICS
from omnictl.telemetry.spans import prefixed

_INSTRUMENTS = {
    "version": ("gauge", "{version}", "The version of a replica's weights"),
    "lag": ("gauge", "{version}", "How many versions a replica is behind the newest in its fleet"),
    "ready": ("gauge", "1", "Whether a replica answers requests"),
    "bytes": ("counter", "By", "The size of the updates that a replica applied"),
    "pause": ("histogram", "s", "How long an update kept a replica's gate closed"),
    "failures": ("counter", "{update}", "Updates that a replica took on and did not apply"),
}
_PAUSE_BUCKETS = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0]

_lock = threading.Lock()
_made: dict[tuple[Any, str], Any] = {}
#: A gauge that is merely set would vanish after one export, so the last values are kept and observed.
_levels: dict[str, dict[str, float]] = {name: {} for name, (kind, *_) in _INSTRUMENTS.items() if kind == "gauge"}


def record(name: str, value: float, replica: str, **attributes: object) -> None:
    """Sets a gauge, adds to a counter or records in a histogram."""
    if (meter := METRICS.source()) is None:
        return
    kind = _INSTRUMENTS[name][0]
    with _lock:
        if (meter, name) not in _made:
            _made[meter, name] = _make(meter, name)
    if kind == "gauge":
        _levels[name][replica] = value
    else:
        instrument = _made[meter, name]
        (instrument.add if kind == "counter" else instrument.record)(
            value, prefixed({"replica": replica, **attributes})
        )


def forget(replica: str, *names: str) -> None:
    """Ends these gauges of a replica that is gone."""
    for name in names:
        _levels[name].pop(replica, None)


def _make(meter: Any, name: str) -> Any:
    kind, unit, text = _INSTRUMENTS[name]
    if kind == "gauge":
        return meter.create_observable_gauge(f"omnictl.{name}", [functools.partial(_observe, name)], unit, text)
    if kind == "counter":
        return meter.create_counter(f"omnictl.{name}", unit, text)
    return meter.create_histogram(f"omnictl.{name}", unit, text, explicit_bucket_boundaries_advisory=_PAUSE_BUCKETS)


def _observe(name: str, _options: object) -> list[Any]:
    from opentelemetry.metrics import Observation

    return [Observation(value, prefixed({"replica": replica})) for replica, value in _levels[name].copy().items()]
