"""Imports modules, and runs each client's command line in a fork. Its arguments: LISTENER EXECUTABLE MODULES."""

import contextlib
import fcntl
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import threading

#: Above every descriptor that a client has.
_SPARE_DESCRIPTORS = 700


def main():
    descriptor, executable, *modules = sys.argv[1:]
    given = dict(os.environ)
    gc.disable()
    for module in modules:
        with contextlib.suppress(ModuleNotFoundError):  # Releases differ in what they have.
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    for name, _ in given.items() & os.environ.items():  # What the imports have set stays.
        del os.environ[name]
    multiprocessing.set_executable(executable)  # What a program spawns starts warm too.

    client = _fork_for_a_client(socket.socket(fileno=int(descriptor)))
    _, received, *_ = socket.recv_fds(client, 1, 250)
    with client.makefile("rb", buffering=0) as lines:  # A buffer could swallow a signal that follows.
        request = json.loads(lines.readline())
    with contextlib.suppress(PermissionError):  # The client leads a session of its own.
        os.setpgid(0, request["group"])
    if program := os.fork():
        _supervise(program, client)
    client.close()
    _take_the_clients_place(request, received)
    _run(request["argv"])


def _fork_for_a_client(listener):
    """Returns only in a fork. The server itself ends with its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            return client
        client.close()
    os._exit(0)


def _supervise(program, client):
    """Passes the client's signals on, kills the program if the client dies, and reports how the program ended."""

    def pass_on():
        with contextlib.suppress(OSError):
            while number := client.recv(1):
                os.kill(program, ord(number))
        with contextlib.suppress(ProcessLookupError):
            os.kill(program, signal.SIGKILL)

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=pass_on).start()
        client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]))
    finally:
        os._exit(0)


def _take_the_clients_place(request, received):
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, _SPARE_DESCRIPTORS) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for spare, descriptor in zip(spares, request["descriptors"], strict=True):
        os.dup2(spare, descriptor)
        os.close(spare)
    os.chdir(request["cwd"])
    os.environ.update(request["env"])
    sys.path[1:1] = filter(None, request["env"].get("PYTHONPATH", "").split(os.pathsep))


def _run(argv):
    first, *rest = itertools.dropwhile(lambda word: word in ("-u", "-B", "-s"), argv)
    if first == "-c":
        code, *words = rest
        sys.argv = [first, *words]
        exec(code, vars(sys.modules["__main__"]))
    elif first == "-m":
        sys.argv, sys.path[0] = rest, os.getcwd()
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = [first, *rest], os.path.dirname(first)
        runpy.run_path(first, run_name="__main__")
