"""Traces and metrics through OpenTelemetry, which is neither needed nor imported unless something asks for them."""

from omnictl.telemetry.metrics import forget, record
from omnictl.telemetry.spans import carried, elapsed, served, span

__all__ = ["carried", "elapsed", "forget", "record", "served", "span"]
