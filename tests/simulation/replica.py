"""The real replica over a small engine, which checks the guarantees from below: by what is in its ranks' memory."""

import functools
import itertools

from omnictl.errors import Error, Reason
from omnictl.fanout import Call
from omnictl.internal.v1 import worker_pb2
from omnictl.replica.machine import Machine
from omnictl.replica.ranks import Ranks
from omnictl.replica.service import Service
from omnictl.replica.state import State
from omnictl.shim.engine import Engine
from tests.simulation.kernel import Lane, Process, require
from tests.simulation.network import Peer
from tests.simulation.worker import DISCARDED, NAMES, START, Worker


class WorkerPeer(Peer):
    def start(self, method, request, seconds):
        """Probes would be most of the messages, so one that is sure of its answer takes a short cut."""
        network, worker = self.network, self.network.servers[self.address]
        if method != "GetStatus" or worker.process.dead or worker.process.frozen or network.kernel.chance(0.02):
            return super().start(method, request, seconds)
        return Call().settle(worker.probe_reply)


class Replica(Engine):
    name, version, model = "simulated", "1", "model"
    sleep_tags, no_sleep, no_lora = ("weights", "kv_cache"), "", ""

    def __init__(self, world, address, incarnation, ranks, start_seconds=0.0):
        self.world, self.kernel, self.address = world, world.kernel, address
        self.process = Process(address)
        self.ranks = [Worker(world, self, rank) for rank in range(ranks)]
        #: The tickets of the requests that are running.
        self.running = []
        #: The contents that reached every rank, each with its version.
        self.applied = {START: 0}
        self.latest = START
        self.adapters_applied = set()
        #: Set by whoever has paused the replica or put it to sleep.
        self.held_by_caller = self.operated = False
        #: Whether a failure or a sleep may have left it not ready, and whether a request on it never ends.
        self.harmed = self.stuck = False
        #: Whether a write has begun since the last one that was applied.
        self.written = False
        #: The ids of the updates whose leases lapsed here.
        self.lapsed = set()
        self.paused = self.stale_caches = self.catching_up = False
        self.asleep = set()
        self._update = self._content = None
        self._commands = 0
        self._undoing = self._was_in_doubt = False
        self._label = 0
        self._waiters = []
        self._answers_for_all = self.kernel.chance(0.5)

        self.state = State(address, incarnation, self.kernel.clock, itertools.count(1))
        workers = Ranks(self, "", lambda to, name: WorkerPeer(world.network, self.process, to, name))
        self._lane = Lane(self.kernel, self.process)
        self.machine = Machine(self.state, self, workers, self._lane)
        self.service = Service(self.machine, ())
        self.state.lapsed = functools.partial(self._note_lapse, self.state.lapsed)
        for worker in self.ranks:
            workers.join(worker_pb2.JoinRequest(worker=worker.status))
        self.kernel.spawn(self.process, self._started, delay=start_seconds) if start_seconds else self._started()
        for server in (self, *self.ranks):
            world.network.servers[server.process.name] = server
        self.kernel.spawn(self.process, self._tick)

    @property
    def ready(self):
        return self.machine.gate.refusal() is None

    @property
    def busy(self):
        return self._lane.busy or self._commands

    def contents(self):
        """What requests would meet: each tensor's content, and each adapter's."""
        rank = self.ranks[0]
        return rank.weights | {name: rank.adapters.get(number) for name, number in self.machine.gate.adapters.items()}

    def answer(self, method, request, deadline):
        if method == "NamePeers":
            raise Error(Reason.UNIMPLEMENTED, "a simulated replica catches up only from files, as with --no-peers")
        reply = getattr(self.service, method)(request, deadline)
        targets = [attempt.lora for attempt in self.state.active]
        apart = len(targets) < 2 or (None not in targets and len(set(targets)) == len(targets))
        require(apart, "6: only updates of different adapters hold leases together", self.address, targets)
        return reply

    # The engine, as the replica drives it

    def run(self, command):
        parsed, waiters = worker_pb2.Command.FromString(command), []
        self._commands += 1
        self._undoing = parsed.HasField("undo")
        futures = [worker.lane.submit(lambda worker=worker: worker.execute(parsed)) for worker in self.ranks]
        for future in futures:
            future.add_done_callback(lambda _: self._executed(futures, waiters))
        awaited = futures if self._answers_for_all else futures[:1]
        while not self.kernel.wait_for(lambda: all(future.ended for future in awaited), waiters, 2.0):
            if any(worker.process.dead for worker in self.ranks):
                raise RuntimeError("a worker has died")
        return [future.result() for future in awaited]

    def pause(self, keep):
        self.paused = True
        self.world.maybe_fail()

    def resume(self):
        require(not self.held_by_caller, "3: an update never lifts a caller's pause or sleep", self.address)
        self.harmed, harmed = True, self.harmed
        self.world.maybe_fail()
        self.paused, self.harmed = False, harmed
        self.kernel.wake(self._waiters)

    def clear_caches(self):
        self.kernel.block(self.world.duration())
        self.world.maybe_fail()
        self.stale_caches = False

    def label(self, version):
        update, content, state = self._update, self._content, self.state
        if self._undoing:
            return require(version == self._label, "3: an undone write keeps the version", version, self._label)
        for name in content.names:
            values = {worker.weights[name] for worker in self.ranks}
            require(values == {content.number}, "1: success means applied on every rank", self.address, values)
        if not (self._was_in_doubt or state.stale or self.world.confused):
            require(content.number not in self.applied, "6: an update id applies once", self.address, update.update_id)
            rises = version > self._label or self.latest == START or update.rewind
            require(rises or self.world.meddled, "6: versions rise", self.address, self._label, version)
        self.written = False
        self.applied[content.number], self.latest, self._label = version, content.number, version
        self.kernel.note(self.address, "has applied", update.update_id, content, "as version", version)
        self.world.poke(self)

    def adapters_changed(self, ids):
        self.adapters_applied.update(self.ranks[0].adapters.get(number) for number in ids.values())

    def sleep(self, level, tags):
        require(not self.running, "3: no request runs into a sleep", self.address)
        self.asleep |= set(tags)
        if level == 2 and "weights" in tags:
            self.harmed = True
            for worker in self.ranks:
                worker.weights = dict.fromkeys(NAMES, DISCARDED)
        self.kernel.block(self.world.duration())

    def wake(self, tags):
        self.kernel.block(self.world.duration())
        self.asleep -= set(tags)

    # What the ranks report

    def writing(self, update, content):
        self._update, self._content, self._was_in_doubt = update, content, bool(self.state.doubtful)
        self.harmed |= self._was_in_doubt
        require(self.paused and "weights" not in self.asleep, "3: writes need a paused, awake engine", self.address)

    def changed(self):
        self.stale_caches = self.written = True
        for ticket in self.running:
            ticket.kept = ticket.kept or self._update.in_flight == 3
            require(ticket.kept or ticket.aborted, "3: no answer spans versions", self.address)

    # Requests

    def request(self, adapter, seconds=0.0):
        """Sends one. It lasts a few steps, and then `seconds` more, or until the storm is over."""
        future = self.machine.gate.request(adapter, lambda: self._abort(future.result()))
        future.add_done_callback(functools.partial(self._admitted, seconds))

    def whole(self):
        """Whether every rank has the same tensors, each from an update that was applied."""
        weights = self.ranks[0].weights
        return all(rank.weights == weights for rank in self.ranks) and self.applied.keys() >= set(weights.values())

    def _admitted(self, seconds, future):
        if error := future.exception():
            require(error.reason in (Reason.NOT_READY, Reason.ASLEEP, Reason.UNKNOWN_ADAPTER), "5: refusals", error)
            return
        ticket = future.result()
        ticket.kept = ticket.aborted = False
        self.running.append(ticket)
        require(not self.held_by_caller, "3: an update never lifts a caller's pause or sleep", self.address)
        require(ticket.version == self._label, "6: an answer carries its version", ticket.version, self._label)
        self._check_step(ticket)
        self.world.admitted(self)
        self.kernel.spawn(self.process, self._generate, ticket, seconds)

    def _generate(self, ticket, seconds):
        if seconds:
            self.stuck = True
            self.kernel.wait_for(lambda: ticket.aborted or not self.world.stormy, self._waiters, seconds)
        for _ in range(self.kernel.random.randrange(1, 4)):
            self.kernel.wait_for(lambda: ticket.aborted or not (self.paused or self._commands), self._waiters)
            if ticket.aborted:
                break
            self._check_step(ticket)
            self.kernel.block(self.kernel.random.random() * 0.1)
        self.running.remove(ticket)
        ticket.close()

    def _check_step(self, ticket):
        weights = [worker.weights for worker in self.ranks]
        require(self.whole() and not self.asleep, "3: a mixed model never serves", self.address, weights, self.asleep)
        require(not self.stale_caches, "1: stale caches are cleared", self.address)
        if ticket.adapter_id is not None:
            held = {worker.adapters.get(ticket.adapter_id) for worker in self.ranks}
            require(len(held) == 1 and None not in held, "7: a request sees one adapter, never none", held)

    def wake_requests(self):
        self.kernel.wake(self._waiters)

    def _abort(self, ticket):
        ticket.aborted = True
        self.kernel.after(0, self.process, self.kernel.wake, self._waiters)

    def _executed(self, futures, waiters):
        self.kernel.wake(waiters)
        if all(future.ended for future in futures):
            self._commands -= 1
            self.kernel.wake(self._waiters)

    def _note_lapse(self, lapsed):
        for attempt in (attempts := lapsed()):
            self.kernel.note(self.address, "finds that the lease has lapsed")
            self.lapsed.add(attempt.update.update_id)
        return attempts

    def _started(self):
        with self.machine.changing() as state:
            state.need(set(NAMES))
            del state.faults["start"]

    def _tick(self):
        """A tick is left out where it would find nothing to do."""
        while True:
            self.kernel.block(0.5 + self.kernel.random.random() * 3)
            state, well = self.state, not any(worker.process.dead or worker.process.frozen for worker in self.ranks)
            probes = [rank.probe for rank in self.machine.ranks._ranks.values() if rank.probe]
            well = well and all(probe.done() and not probe.exception() for probe in probes)
            if state.active or state.adapters.retired or state.faults or not well:
                self.service.tick()
            if (self.state.stale or self.state.awaited) and not self.catching_up:
                self.catching_up = True
                self.kernel.spawn(self.process, self._catch_up)

    def _catch_up(self):
        self.service.catch_up.run()
        self.catching_up = False
