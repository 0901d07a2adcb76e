"""Several hosts on one machine, as network namespaces on a bridge, and processes that run on them.

It needs `unshare`, `nsenter`, `ip` and `tc`, and either user namespaces or root. The hosts have no route to anywhere
else.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import traceback
import uuid
from pathlib import Path

import omnictl
from tests.helpers.forks import forks

DEADLINE = 120
_PATH = {**os.environ, "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
_HOLD = ["sh", "-c", "echo; exec cat"]  # ends with its input, so also when the tests are killed


class Host:
    """Without a namespace, it is this host's loopback."""

    def __init__(self, pid=None, number=0, kinds=(), switch=None):
        self.pid, self.number, self._kinds, self._switch = pid, number, kinds, switch
        self.ipv4, self.ipv6 = (f"10.77.0.{number}", f"[fd77::{number}]") if pid else ("127.0.0.1", "[::1]")

    def command(self, *argv):
        flags = [f"--{kind}" for kind in self._kinds]
        enter = ["nsenter", "--target", self.pid, "--preserve-credentials", *flags] if self.pid else []
        return [str(word) for word in (*enter, *argv)]

    def shell(self, script):
        subprocess.run(self.command("sh", "-ec", script), check=True, env=_PATH, timeout=DEADLINE)

    def limit(self, megabits):
        """Limits how fast it sends and receives. None lifts the limit."""
        rule = f"tbf rate {megabits}mbit burst {max(megabits, 128)}kb latency 50ms" if megabits else "pfifo"
        self.shell(f"tc qdisc replace dev eth0 root {rule}")
        self._switch.shell(f"tc qdisc replace dev port{self.number} root {rule}")

    def traffic(self):
        """The bytes that it has received and sent."""
        [line] = [line for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines() if "eth0:" in line]
        counters = line.partition(":")[2].split()
        return int(counters[0]), int(counters[8])

    def enter(self):
        """Moves this process, which must have one thread."""
        for kind in self._kinds:
            with open(f"/proc/{self.pid}/ns/{kind}") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), f"cannot enter a {kind} namespace")


@contextlib.contextmanager
def network(size):
    """Yields `size` hosts."""
    with contextlib.ExitStack() as stack:

        def hold(argv):
            holder = stack.enter_context(subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert holder.stdout.readline(), "these tests need root, or `unshare -Urn true` to work"
            return holder.pid

        as_root = ["--map-root-user"] if subprocess.run(["unshare", "-Urn", "true"]).returncode == 0 else []
        kinds = ("user", "net") if as_root else ("net",)
        switch = Host(hold(["unshare", *as_root, "--net", *_HOLD]), 0, kinds)
        switch.shell("ip link add name switch type bridge; ip link set switch up")
        hosts = [
            Host(hold(switch.command("unshare", "--net", *_HOLD)), index + 1, kinds, switch) for index in range(size)
        ]
        for host in hosts:
            port = f"port{host.number}"
            switch.shell(f"ip link add name {port} up master switch type veth peer name eth0 netns {host.pid}")
            host.shell(
                f"ip link set lo up; ip address add {host.ipv4}/24 dev eth0; "
                f"ip address add {host.ipv6.strip('[]')}/64 dev eth0 nodad; ip link set eth0 up"
            )
        yield hosts


def nccl_host():
    """Variables that make NCCL take a process for a host of its own, which it reaches over loopback."""
    return {"NCCL_HOSTID": uuid.uuid4().hex, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


class Actor:
    """An object in a process of its own on `host`. Calling a method here calls it there."""

    def __init__(self, host, kind, *args, env=None, **kwargs):
        self.host = host
        self._pipe, theirs = forks.Pipe()
        self._process = forks.Process(target=_act, args=(host, env or {}, theirs, kind, args, kwargs))
        self._process.start()
        theirs.close()
        self.pid, self._built = self._process.pid, False

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.start(method, *args, **kwargs)
            return self.result()

        return call

    def start(self, method, *args, **kwargs):
        if not self._built:
            self._built = True
            self.result(5 * DEADLINE)
        self._pipe.send((method, args, kwargs))

    def result(self, seconds=DEADLINE):
        assert self._pipe.poll(seconds), f"no answer in {seconds} s"
        failure, value = self._pipe.recv()
        if failure:
            raise failure
        return value

    @property
    def state(self):
        """The letter that `ps` shows, or X."""
        try:
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(") ")[2][0]
        except (FileNotFoundError, ProcessLookupError):
            return "X"

    def signal(self, number):
        os.kill(self.pid, number)

    def holdings(self):
        """How many descriptors and threads it has."""
        return tuple(len(list(Path(f"/proc/{self.pid}", part).iterdir())) for part in ("fd", "task"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join(DEADLINE)
        self._pipe.close()


def together(actors, method, *args, **kwargs):
    for actor in actors:
        actor.start(method, *args, **kwargs)
    return [actor.result() for actor in actors]


def _act(host, env, pipe, kind, args, kwargs):
    host.enter()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    built = []
    _answer(pipe, lambda: built.append(kind(*args, **kwargs)))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, args, kwargs = pipe.recv()
            _answer(pipe, lambda: getattr(built[0], method)(*args, **kwargs))  # noqa: B023


def _answer(pipe, call):
    try:
        pipe.send((None, call()))
    except omnictl.Error as error:
        pipe.send((error, None))
    except Exception:
        pipe.send((RuntimeError(traceback.format_exc()), None))
