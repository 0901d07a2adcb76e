"""Marks that several suites share."""

import sys

import pytest

needs_threads_at_exit = pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="this Python starts no thread once the main one has ended"
)
