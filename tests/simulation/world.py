"""One schedule: a seed picks a fleet, a gateway or none, updates, requests, other people's calls and the faults.

To replay a failure and read every step of it: python -m tests.simulation.world SEED [SCENARIO]
"""

import collections
import contextlib
import functools
import itertools
import sys

from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.transaction import LEASE_SECONDS
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import weight_service_pb2 as pb
from tests.simulation.gateway import ADDRESS, Gateway
from tests.simulation.kernel import Condition, Kernel, installed, require
from tests.simulation.network import SILENCE, Network, Weather
from tests.simulation.oracle import ADAPTER, ADAPTERS, Oracle
from tests.simulation.replica import Replica
from tests.simulation.worker import DISCARDED, NAMES, START, Content
from tests.simulation.writer import Writer

VICTIMS = ("writer", "replica", "worker", "gateway")
FAULTS = ("kill", "freeze", "cut")
#: A seed that is a multiple of this has a long schedule. The others have one or two calls, and at most one fault.
LONG = 10
#: Stories that a random schedule would hardly ever tell.
SCENARIOS = ("late_removal", "racing_adapters", "fleet_restarts", "overwritten_base")


class World:
    def __init__(self, seed, log=None):
        self.kernel = Condition.kernel = Kernel(seed, log)
        self.short = bool(seed % LONG)
        self.network = Network(self.kernel)
        self.oracle = Oracle(self)
        #: What each transfer id and each path brings, and every update id that has been used.
        self.transfers, self.files, self.ids = {}, {}, []
        #: The contents whose writers went on to commit.
        self.committed = {START, DISCARDED}
        self.were_frozen = set()
        #: Whether someone has changed one replica directly, or brought one from another run.
        self.meddled = False
        #: Whether nobody can know the fleet's last update: two writers ran at once, or a new keeper could not learn it.
        self.confused = False
        self.gateway_was_lost = False
        self.stormy = True
        #: What happened, so that the tests can tell that the schedules reach it.
        self.seen = collections.Counter()
        self.replicas, self.incarnations, self.writers, self.outsiders = {}, {}, [], []
        self.gateway = None
        self._failure_rate = self._slowness = self._long_requests = 0.0
        self._numbers = itertools.count(1)
        self._rollbacks = {}
        self._good_weather = self._side_by_side = False
        for number in range(self.kernel.random.choice([1, 2, 2] if self.short else [1, 2, 2, 2, 2, 3])):
            self._start(f"r{number}:1")

    @property
    def addresses(self):
        return [ADDRESS] if self.gateway else list(self.replicas)

    def run_scenario(self, name):
        """Runs one of `SCENARIOS`. The seed picks only the fleet and the timing."""
        self.kernel.preemption = self.kernel.random.choice([0, 0.02, 0.2])
        self.kernel.run(getattr(self, f"_{name}"), limit=3000)
        return self

    def run(self, only_fault=None):
        """`only_fault` is a step, a fault and a victim: it strikes one plain update, and all else is well."""
        kernel, random = self.kernel, self.kernel.random
        kernel.preemption = random.choice([0, 0.02, 0.2])
        if only_fault[2] == "gateway" if only_fault else kernel.chance(0.25 if self.short else 0.4):
            self.gateway = Gateway(self)
            self.seen["gateway"] += 1
        if only_fault:
            story, faults = self._plain_story, [only_fault]
        elif not self.short and len(self.replicas) > 1 and kernel.chance(0.15):
            story, faults = self._story_in_good_weather, [(random.randrange(1, 300), "kill", "writer")]
            faults = faults if kernel.chance(0.5) else []
        elif not self.short and kernel.chance(0.05):
            story, faults = self._adapters_in_good_weather, []
        else:
            story = self._adapters_story if not self.short and kernel.chance(0.2) else self._story
            count, steps = (1, 130) if self.short else (random.randrange(4), 350)
            faults = [(random.randrange(1, steps), random.choice(FAULTS), random.choice(VICTIMS)) for _ in range(count)]
            self.network.weather = Weather(*(random.choice([0, 0, 0.01, 0.06]) for _ in range(3)))
            self._failure_rate, self._slowness = random.choice([0, 0, 0.04]), random.choice([0, 0, 0.03])
            self._long_requests = random.choice([0, 0, 0, 0.15])
        for step, fault, victim in faults:
            kernel.at_step[step] = functools.partial(self._strike, fault, victim)
        self.seen["short" if self.short else "long"] += 1
        kernel.run(story, limit=3000)
        return self

    # What the writers ask

    def new_content(self, names):
        return Content(next(self._numbers), names)

    def save(self, path, content):
        self.files[path] = content

    def committing(self, update, content, direct):
        self.committed.add(content.number)
        if not direct:
            self.oracle.committing(update, content)

    # What the replicas and workers ask

    def content_of(self, update):
        if update.previous:
            return self._rollbacks.setdefault(update.update_id, self.new_content(()))
        return self.files[update.path] if update.path else self.transfers[update.transfer.transfer_id].content

    def duration(self):
        slow = self._slowness and self.kernel.chance(self._slowness)
        return self.kernel.random.random() * (25 if slow else 0.02)

    def maybe_fail(self, reason=None):
        if self._failure_rate and self.kernel.chance(self._failure_rate):
            raise Error(reason, "planned failure") if reason else RuntimeError("planned failure")

    def admitted(self, replica):
        self.seen["request"] += 1
        for writer in self.writers:
            transaction = writer.transaction
            if transaction and not self.gateway and transaction.update.update_id == replica.state.header.update_id:
                self._check_together(transaction, replica)
        for other in () if self.confused or self.meddled else self.replicas.values():
            if other.latest == replica.latest and other.ready and not other.state.closed() and other.whole():
                ours, theirs = replica.ranks[0].weights, other.ranks[0].weights
                same = ours == theirs or other.applied[other.latest] != replica.applied[replica.latest]
                require(same, "6: a version and its id name one state", replica.address, ours, other.address, theirs)

    # The story

    def _plain_story(self):
        writer = self._new_writer()
        writer.start(writer.train_plainly)
        self._play_out()

    def _story_in_good_weather(self):
        self._good_weather = True
        if self.kernel.chance(0.6):
            replica = self.kernel.random.choice(list(self.replicas.values()))
            self.kernel.spawn(replica.process, replica.request, None, 1000, delay=self.kernel.random.random() * 0.4)
            self.seen["endless request"] += 1
        writer = self._new_writer()
        writer.start(writer.train_in_good_weather, 2)
        self._play_out()

    def _story(self):
        kernel, random = self.kernel, self.kernel.random
        writer = self._new_writer()
        writer.start(writer.train, random.choice([1, 1, 2] if self.short else [1, 2, 2, 2, 3, 4]))
        often = 0.25 if self.short else 1
        if kernel.chance(0.15 * often):
            self.confused = True
            rival = self._new_writer()
            rival.start(rival.train, 1)
        for _ in range(random.choice([1, 2]) if kernel.chance(0.4 * often) else 0):
            replica = random.choice(list(self.replicas.values()))
            if not replica.operated:
                replica.operated = True
                kernel.spawn(replica.process, self._operate, replica, delay=random.random())
        if len(self.replicas) > 1 and kernel.chance(0.25 * often):
            self._meddle(random.choice(list(self.replicas)), random.random() ** 2 * 3)
        self._play_out()

    def _adapters_in_good_weather(self):
        """One adapter is held up by a request that does not end."""
        first = self._new_writer()
        first.start(first.train_adapter_in_good_weather, 1)
        while not first.done:
            self.kernel.block(0.05)
        replica = self.kernel.random.choice(list(self.replicas.values()))
        self.kernel.spawn(replica.process, replica.request, ADAPTER, self.kernel.random.choice([0, 1000]))
        self._side_by_side_with(first, Writer.train_adapter_in_good_weather, ADAPTERS)

    def _adapters_story(self):
        first = self._new_writer()
        first.start(first.train_adapter, self.kernel.random.randrange(1, 4))
        self.kernel.block(1e-3)
        self._side_by_side_with(first, Writer.train_adapter, ADAPTERS[1 : self.kernel.random.choice([2, 3])])

    def _late_removal(self):
        """An adapter is removed and added again, while the network delivers many calls a second time, late."""
        self.network.weather = Weather(repeated=0.5)
        writer = self._new_writer()
        writer.start(writer.train_in_order, ["lora", "remove", "lora"])
        self._play_out()

    def _racing_adapters(self):
        """Writers on connections of their own commit different adapters at once, while calls get lost.

        Each needs a majority of the replicas. With fewer, two could reach no replica in common, and one update be lost.
        """
        self._side_by_side = True
        for number in range(len(self.replicas), 3):
            self._start(f"r{number}:1")
        self.network.weather = Weather(lost=0.04)
        for adapter in ADAPTERS:
            writer = self._new_writer(adapter=adapter)
            writer.start(writer.train_in_order, ["lora", "lora"], 2)
        self._play_out()

    def _overwritten_base(self):
        """A partial update overwrites some of the base that the next update's delta may have."""
        writer = self._new_writer()
        writer.start(writer.train_in_order, [NAMES, NAMES[:1], NAMES])
        self._play_out()

    def _fleet_restarts(self):
        """Every replica restarts between two updates, so that only the writer knows the fleet's version."""
        writer = self._new_writer()

        def story():
            writer.train_in_order([NAMES, NAMES])
            for replica in list(self.replicas.values()):
                self._restart(replica)
            self.kernel.block(10)
            writer.train_in_order([NAMES])

        writer.start(story)
        self._play_out()

    def _side_by_side_with(self, first, story, adapters):
        self._side_by_side = True
        self.seen["side by side"] += 1
        beside = first if first.connections and self.kernel.chance(0.5) else None
        for adapter in adapters:
            writer = self._new_writer(adapter=adapter, beside=beside)
            writer.start(story, writer, self.kernel.random.choice([1, 2, 3, 3]))
        self._play_out()

    def _play_out(self):
        kernel, random = self.kernel, self.kernel.random
        while not all(writer.done or writer.process.dead for writer in self.writers + self.outsiders):
            kernel.block(random.random() * (0.2 if kernel.now < 0.8 else 6) * (3 if self.short else 1))
            self.poke(random.choice(list(self.replicas.values())))
        self._calm_down()
        self._check_at_rest()
        if not self.short and kernel.chance(0.3):  # it costs as much as the rest of a schedule
            self._converge()

    def poke(self, replica):
        """Sends a request."""
        if self.stormy:
            random = self.kernel.random
            seconds = random.choice([3, 20, 1000]) if self.kernel.chance(self._long_requests) else 0
            self.seen["slow request"] += bool(seconds)
            self.kernel.spawn(
                replica.process,
                replica.request,
                random.choice(ADAPTERS if self._side_by_side else [None, None, ADAPTER]),
                seconds,
            )

    def _new_writer(self, **options):
        self.writers.append(writer := Writer(self, f"w{len(self.writers)}", **options))
        return writer

    def _meddle(self, address, delay):
        self.outsiders.append(outsider := Writer(self, f"outsider{len(self.outsiders)}", direct=address))
        outsider.start(outsider.meddle, delay=delay)

    def _start(self, address, seconds=0.0):
        incarnation = f"{address}#{len(self.incarnations)}"
        replica = Replica(self, address, incarnation, 1 + self.kernel.chance(0.1 if self.short else 0.25), seconds)
        self.replicas[address] = self.incarnations[incarnation] = replica

    def _strike(self, fault, victim):
        kernel, random = self.kernel, self.kernel.random
        if not (self.stormy and self.writers):
            return
        if victim == "gateway" and not self.gateway:
            fault, victim = "kill", "replica"
        replica, writer = random.choice(list(self.replicas.values())), self.writers[-1]
        caller = self.gateway.process if self.gateway else writer.process
        worker, seconds = random.choice(replica.ranks), random.choice([0.5, 8, 30])
        processes = {
            "writer": [writer.process],
            "replica": [replica.process, *(rank.process for rank in replica.ranks if fault == "kill")],
            "worker": [worker.process],
            "gateway": [caller],
        }[victim]
        kernel.note("FAULT:", fault, processes[0].name, seconds)
        self.seen[f"{fault} {victim}"] += 1
        if fault == "cut":
            pair = {
                "worker": (replica.address, worker.process.name),
                "replica": (caller.name, replica.address),
            }.get(victim, (writer.process.name, ADDRESS if self.gateway else replica.address))
            self.network.cuts.add(pair)
            kernel.after(seconds, kernel.outside, self.network.cuts.discard, pair)
            return
        for process in processes:
            if fault == "kill":
                process.dead = True
                self.network.hang_up(process, 0.001)
            else:
                process.frozen = True
                self.were_frozen.add(process)
                kernel.after(seconds, kernel.outside, kernel.thaw, process)
                if seconds > SILENCE:
                    self.network.hang_up(process, SILENCE)
        if fault != "kill":
            return
        if victim == "writer":
            self._restart_writer(writer)
        elif victim == "gateway":
            self.gateway_was_lost = True
            kernel.after(min(seconds, 8), kernel.outside, self._restart_gateway, self.gateway)
        else:
            kernel.after(seconds, kernel.outside, self._restart, replica)

    def _restart_writer(self, dead):
        if dead.done:
            return
        writer = self._new_writer(adapter=dead.adapter)
        if self._side_by_side:
            writer.start(writer.train_adapter, 1)
            return
        writer.start(*((writer.train_in_good_weather, 1) if self._good_weather else (writer.train, 1)))

    def _restart_gateway(self, dead):
        if self.gateway is dead:
            self.kernel.note("the gateway restarts")
            self.gateway = Gateway(self)

    def _restart(self, replica):
        """The replica that takes its place may be slow to start, or may have served another run."""
        kernel = self.kernel
        if self.replicas[replica.address] is not replica:
            return
        kernel.note(replica.address, "restarts")
        for process in (replica.process, *(worker.process for worker in replica.ranks)):
            process.dead = True
            self.network.hang_up(process, 0.001)
        if len(self.replicas) > 1 and kernel.chance(0.2):
            self._start(replica.address)
            self._bring_from_another_run(self.replicas[replica.address])
        else:
            self._start(replica.address, kernel.random.choice([0, 0, 6]))

    def _bring_from_another_run(self, replica):
        """That run had a higher version, and may have used the same ids."""
        content, self.meddled = self.new_content(NAMES), True
        self.seen["another run"] += 1
        self.save(str(content), content)
        self.committed.add(content.number)
        update = pb.Update(update_id=self.kernel.random.choice(["w0.2", "other"]), version=50, path=str(content))

        def load():
            with contextlib.suppress(Error):
                replica.answer("UpdateWeights", pb.UpdateWeightsRequest(update=update), Deadline(60))

        self.kernel.spawn(replica.process, load)

    def _operate(self, replica):
        """Pauses a replica or puts it to sleep for a while, whatever the writers are doing."""
        kernel, random = self.kernel, self.kernel.random

        def call(method, request):
            kernel.note("operator ->", replica.address, method)
            return replica.answer(method, request, Deadline(random.choice([0.05, 30, 30])))

        sleeps = kernel.chance(0.5)
        with contextlib.suppress(Error):
            if sleeps:
                call("Sleep", engines.SleepRequest(level=random.choice([1, 2]), in_flight=random.choice([1, 2])))
            else:
                call("Pause", engines.PauseRequest(in_flight=random.choice([1, 2, 3])))
            replica.held_by_caller = True
            self.seen["sleep" if sleeps else "pause"] += 1
            if sleeps and kernel.chance(0.7):
                call("Wake", engines.WakeRequest(tags=["weights"]))
            kernel.block(random.random() * 2)
        replica.held_by_caller = False
        while True:
            with contextlib.suppress(Error):
                call("Wake", engines.WakeRequest()) if sleeps else call("Resume", engines.ResumeRequest())
                break
            kernel.block(2)
        replica.operated = False

    def _calm_down(self):
        """Ends the faults, and waits for what they have left under way."""
        kernel = self.kernel
        self.stormy, self._failure_rate, self._slowness = False, 0.0, 0.0
        self.network.weather = Weather()
        for replica in self.replicas.values():
            replica.wake_requests()
        calm_at = kernel.now
        while (
            self.network.cuts
            or self.network.quiet_at > kernel.now + 0.01
            or not all(map(_idle, self.replicas.values()))
            or any(writer.process.frozen for writer in self.writers)
            or (self.gateway and (self.gateway.process.dead or self.gateway.process.frozen))
        ):
            kernel.block(2.3)
            require(
                kernel.now < calm_at + 100 + LEASE_SECONDS,
                "5: leases and faults end",
                *map(_why, self.replicas.values()),
            )

    def _check_together(self, transaction, replica):
        """`replica` serves an update whose writer is still at work on it."""
        update_id = transaction.update.update_id
        try:
            attempt = replica.state.find(update_id)
        except Error:
            return
        if attempt.lease_id != transaction.lease.lease_id or update_id in replica.lapsed or attempt.lora:
            return
        for statuses in transaction.statuses.values():
            other = self.incarnations[statuses[0].header.incarnation]
            waited = other.process.dead or replica.latest in other.applied or transaction.update.path == "latest"
            require(waited, "4: none resumes until all have applied or been dropped", replica.address, other.address)

    def _survey(self):
        """Lets the fleet's keeper, if it has one, reach every replica. Returns whether it has."""
        keepers = [writer for writer in self.writers if not writer.process.dead and writer.connections]
        if self.gateway:
            survey = self.gateway.survey
        elif keepers and keepers[-1].connections.ledger.in_charge:
            survey = functools.partial(keepers[-1].connections.survey, Deadline(600))
        else:
            return False
        for _ in range(3):  # one finds a silent replica, the next reads it, and the last sees what it has loaded
            survey()
            if self._all_agree():
                break
            self.kernel.block(0.01)
            while not all(map(_idle, self.replicas.values())):
                self.kernel.block(0.3)
        return True

    def _all_agree(self):
        stamps = [replica.state.record.stamp for replica in self.replicas.values()]
        return all(stamp == stamps[0] for stamp in stamps) and all(replica.ready for replica in self.replicas.values())

    def _check_at_rest(self):
        for outsider in self.outsiders:
            outsider.process.dead = outsider.process.dead or self.kernel.chance(0.5)
        kept = self._survey()
        for replica in self.replicas.values():
            written = {content for worker in replica.ranks for content in worker.weights.values()}
            files = {content.number for content in self.files.values()}  # a replica may load these by itself
            require(written <= self.committed | files, "2: refused means untouched", written)
            require(replica.whole() or not replica.ready, "3: a mixed model is not ready", replica.address)
            if kept and not self.confused:
                self.oracle.check(replica)
                self.seen["judged"] += 1
            self.seen["ready" if replica.ready else "not ready"] += 1
            self.seen.update(pb.UpdateState.Name(attempt.status.state) for attempt in replica.state._history.values())
            self.seen["lapse"] += len(replica.lapsed)
        if kept and not self.confused:
            held = [replica.contents() for replica in self.replicas.values() if replica.ready]
            require(all(one == held[0] for one in held), "ready replicas hold the same", held)

    def _converge(self):
        """One more update must bring every survivor to the same weights, with nothing left over."""
        replicas = self.replicas.values()
        for replica in replicas:
            if "resume" in replica.state.faults:  # it says so in its status
                replica.answer("Resume", engines.ResumeRequest(), Deadline(30))
        for writer in self.writers + self.outsiders:
            writer.process.dead = True
        writer = self._new_writer()

        def finish():
            require(writer.send(*writer.describe(NAMES, files=False)), "the survivors converge", writer.error)
            for writer.adapter in ADAPTERS:
                known = [
                    lora.name
                    for replica in replicas
                    for lora in (*replica.state.loras.values(), *replica.state.awaited)
                ]
                if writer.adapter in known:
                    update, content = writer.describe("lora", files=False)
                    update.keep_previous = False
                    require(writer.send(update, content), "the survivors converge", writer.error, *map(_why, replicas))

        writer.start(finish)
        while not writer.done:
            self.kernel.block(0.2)
        for replica in replicas:
            replica.request(None)
        for _ in range(20):
            self.kernel.block(0.4)
            if not (left := [thing for replica in replicas for thing in _leftovers(replica)]):
                break
        require(not left, "5: everything is released", *left)
        states = {(replica.state.header.version, replica.ready, str(replica.contents())) for replica in replicas}
        require(
            len(states) == 1 and all(replica.ready for replica in replicas),
            "the survivors converge",
            *map(_why, replicas),
        )


def _idle(replica):
    processes = [replica.process, *(worker.process for worker in replica.ranks)]
    passing = any(key.startswith(("lost", "call", "start")) for key in replica.state.faults)
    generating = replica.running and "resume" not in replica.state.faults
    busy = replica.state.active or replica.operated or replica.busy or passing or generating
    return not (busy or any(process.dead or process.frozen for process in processes))


def _why(replica):
    active = [pb.UpdateState.Name(attempt.status.state) for attempt in replica.state.active]
    return f"{replica.address}: version {replica.state.header.version}, {replica.state.not_ready()}, active {active}"


def _leftovers(replica):
    gate, named = replica.machine.gate, set(replica.machine.gate.adapters.values())
    things = {
        "a paused engine": replica.paused,
        "requests": gate.running() or gate.waiting(),
        "a staged update": any(worker.staged for worker in replica.ranks),
        "adapters": any(worker.adapters.keys() != named for worker in replica.ranks),
    }
    return [f"{replica.address} has {thing}" for thing, there in things.items() if there]


if __name__ == "__main__":
    steps = []
    try:
        with installed():
            world = World(int(sys.argv[1]), steps)
            world.run_scenario(sys.argv[2]) if sys.argv[2:] else world.run()
    finally:
        print("\n".join(steps))
