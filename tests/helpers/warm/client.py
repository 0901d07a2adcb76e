"""Has server.py run a command line, and stands in for that process: client.py SOCKET ARGUMENTS_OF_PYTHON."""

import contextlib
import json
import os
import signal
import socket
import sys

PASSED_ON = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def main():
    listed = [int(name) for name in os.listdir("/proc/self/fd")]
    descriptors = [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]
    request = {"argv": sys.argv[2:], "env": dict(os.environ), "cwd": os.getcwd(), "group": os.getpgrp()}
    server = socket.socket(socket.AF_UNIX)
    server.connect(sys.argv[1])
    socket.send_fds(server, [b"\0"], descriptors)
    server.sendall(json.dumps({**request, "descriptors": descriptors}).encode() + b"\n")
    for number in PASSED_ON:
        signal.signal(number, lambda number, _frame: server.send(bytes([number])))
    status = int(server.recv(16) or 1)  # Nothing comes if the server has died.
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main()
