"""The error that a shim raises, and the helpers that word it."""

from omnictl.errors import Error, Reason, as_error, listing
from omnictl.replica.gate import unknown_adapter

__all__ = ["Error", "Reason", "as_error", "listing", "unknown_adapter"]
