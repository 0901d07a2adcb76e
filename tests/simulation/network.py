"""Calls that can be lost, late or repeated, and that fail as gRPC's do."""

import dataclasses

import greenlet

from omnictl.deadline import Deadline
from omnictl.errors import Error, Reason, located
from omnictl.fanout import Call

#: How long keepalive takes to notice a frozen or cut-off peer.
SILENCE = 6.0


@dataclasses.dataclass
class Weather:
    """The chances for each message."""

    lost: float = 0.0
    late: float = 0.0
    repeated: float = 0.0


class Network:
    def __init__(self, kernel):
        self.kernel = kernel
        self.weather = Weather()
        #: Pairs of names between which nothing passes.
        self.cuts = set()
        #: When the last message that has been sent will have arrived.
        self.quiet_at = 0.0
        #: What listens on each address: it has a `process`, and `answer(method, request, deadline)`.
        self.servers = {}
        self._open = {}
        kernel.connect = lambda address: Peer(self, greenlet.getcurrent().process, address)

    def hang_up(self, process, seconds):
        """Fails the open calls to a process, unless they are answered within `seconds`."""
        for future, (peer, target) in self._open.items():
            if target is process:
                self.kernel.after(seconds, peer.process, peer.unreachable, future)

    def send(self, peer, method, request, seconds):
        kernel, server, future = self.kernel, self.servers[peer.address], Call()
        self._open[future] = peer, server.process
        future.add_done_callback(self._open.pop)
        if seconds < 1000:
            kernel.after(seconds, peer.process, peer.time_out, future)
        if server.process.dead or server.process.frozen:
            kernel.after(0.001 if server.process.dead else SILENCE, peer.process, peer.unreachable, future)
        data = request.SerializeToString()
        for copy in range(2 if kernel.chance(self.weather.repeated) else 1):
            if (delay := self._delay(peer, future, late=bool(copy))) is not None:
                answered = None if copy else future
                arguments = peer, server, method, type(request).FromString(data), seconds, answered
                kernel.spawn(server.process, self._answer, *arguments, delay=delay)
        return future

    def _answer(self, peer, server, method, request, seconds, future):
        reply = error = None
        try:
            reply = server.answer(method, request, Deadline(seconds).sooner())
        except Error as refusal:
            error = located(Error(refusal.reason, refusal.message), peer.name)
        self.kernel.note(peer.process.name, "<-", server.process.name, method, error or "")
        if future and (delay := self._delay(peer, future)) is not None:
            self.kernel.after(delay, peer.process, future.settle, reply, error)

    def _delay(self, peer, future, late=False):
        """None for a message that is lost. Whoever waits for a lost or very late one gives up."""
        kernel, weather, luck = self.kernel, self.weather, self.kernel.random.random()
        if luck < weather.lost or (peer.process.name, peer.address) in self.cuts:
            kernel.after(delay := kernel.random.random() * SILENCE, peer.process, peer.unreachable, future)
            self.quiet_at = max(self.quiet_at, kernel.now + delay)
            return None
        delay = 0.0002 + kernel.random.random() * 0.002
        if late or luck < weather.lost + weather.late:
            delay = kernel.random.random() ** 3 * 25
            if delay > SILENCE:
                kernel.after(SILENCE, peer.process, peer.unreachable, future)
        self.quiet_at = max(self.quiet_at, kernel.now + delay)
        return delay


class Peer:
    """One process's connection to an address."""

    def __init__(self, network, process, address, name=""):
        self.network, self.process, self.address, self.name = network, process, address, name or address

    def start(self, method, request, seconds):
        return self.network.send(self, method, request, seconds)

    def call(self, method, request, seconds):
        return self.start(method, request, seconds).result()

    def check_usable(self):
        pass

    def unreachable(self, future):
        if not future.done():
            if self.name != self.address:  # a worker, whose replica needs two more probes to trust it again
                self.network.quiet_at = max(self.network.quiet_at, self.network.kernel.now + 11)
            future.settle(error=Error(Reason.UNREACHABLE, f"{self.name}: unreachable"))

    def time_out(self, future):
        if not future.done():
            future.settle(error=Error(Reason.TIMEOUT, f"{self.name}: no answer in time"))
