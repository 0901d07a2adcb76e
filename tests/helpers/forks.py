"""The tests' one fork server. A fork of a process that has imported torch starts in milliseconds."""

import multiprocessing

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.helpers.preload"])
