"""The bounded cache, for shims."""

from omnictl.recent import Recent

__all__ = ["Recent"]
