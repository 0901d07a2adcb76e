"""This process's metrics in Prometheus' text format, by the client library that every engine's server has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from omnictl import telemetry

_SUFFIXES = {"s": "_seconds"}


def exposition() -> bytes:
    from prometheus_client import generate_latest

    return generate_latest(_Collector())


class _Collector:
    def collect(self) -> Iterator[Any]:
        from prometheus_client import Metric

        for name, series in telemetry.recorded().items():
            kind, unit, text = telemetry.INSTRUMENTS[name]
            metric = Metric(f"omnictl_{name}{_SUFFIXES.get(unit, '')}", text, kind)
            for attributes, (total, counts) in series.items():
                labels = {key: str(value) for key, value in attributes}
                if kind == "histogram":
                    for bound, count in zip([*telemetry.PAUSE_BUCKETS, "+Inf"], counts, strict=True):
                        metric.add_sample(f"{metric.name}_bucket", {**labels, "le": str(bound)}, count)
                    metric.add_sample(f"{metric.name}_count", labels, counts[-1])
                suffix = {"counter": "_total", "histogram": "_sum"}.get(kind, "")
                metric.add_sample(metric.name + suffix, labels, total)
            yield metric
