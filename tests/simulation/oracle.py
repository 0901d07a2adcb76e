"""What the fleet should hold, judged from what its writers sent and were told, and never from omnictl's record."""

from omnictl.record import order
from tests.simulation.kernel import require
from tests.simulation.worker import NAMES, START

#: One writer has the first. Others update the rest beside it.
ADAPTERS = ("policy", "critic", "judge")
ADAPTER = ADAPTERS[0]


class Oracle:
    def __init__(self, world):
        self._world = world
        #: For each tensor and the adapter, the last content that was sent with success, and any whose fate is unknown.
        self.allowed = {name: {START} for name in NAMES} | {name: {None} for name in ADAPTERS}
        self._ever = {name: {START} for name in NAMES} | {name: {None} for name in ADAPTERS}
        #: The version of the last success, for the weights and for the adapter.
        self._versions = {}
        self._last_success = None
        #: The content of each adapter's last success.
        self._adapters = {}
        #: The ids of the rollbacks that have succeeded. One has no content, so any writer may repeat it.
        self._rollbacks = set()

    @property
    def certain(self):
        return all(len(contents) == 1 for contents in self.allowed.values())

    def watched(self, ledger, is_new=lambda: True):
        """A new keeper knows only what the replicas that answer it remember. That is a documented limit."""
        elect, world = ledger._elect, self._world

        def watching(reports):
            if not is_new():
                return elect(reports)
            stamps = [report.record.stamp for report in reports]
            whole = [stamp for stamp in stamps if stamp.width >= len(world.replicas)]
            if self._last_success is None:
                world.confused |= world.meddled
            else:
                world.confused |= not any(order(stamp) >= self._last_success for stamp in whole)
                world.confused |= world.meddled and len(reports) < len(world.replicas)
            record = elect(reports)
            world.confused |= world.meddled and bool(record.local_loras)  # a new connection leaves those where they are
            return record

        ledger._elect = watching
        return ledger

    def committing(self, update, content):
        if update.rewind:  # it may be applied though its writer never hears so
            self._versions.pop(update.lora.name, None)
        for name in self._written(update, content):
            maybe = self._ever[name] if update.previous else {content.number}
            self._ever[name] |= maybe
            self.allowed[name] |= maybe

    def removing(self, name):
        self.allowed[name].add(None)
        self._versions.pop(name, None)

    def succeeded(self, update, content, version, replicas, repeated):
        self._note_success(replicas)
        if repeated or (update.previous and update.update_id in self._rollbacks):
            return
        if update.previous:
            self._rollbacks.add(update.update_id)
        else:
            for name in self._written(update, content):
                self.allowed[name] = {content.number}
        key = update.lora.name
        self._adapters[key] = content.number
        before, self._versions[key] = self._versions.get(key), version
        if not (before is None or update.rewind or self._world.confused):
            require(version > before, "6: the fleet's version never falls", update.update_id, before, version)

    def removed(self, name):
        self._note_success(self._world.replicas.values())
        if self.allowed[name] == {None, self._adapters.get(name)}:
            self.allowed[name] = {None}

    def check(self, replica):
        """Once a keeper has reached it."""
        held = dict.fromkeys(ADAPTERS) | replica.contents()
        right = all(held[name] in contents for name, contents in self.allowed.items())
        if replica.ready:
            require(right, "a ready replica holds what the fleet was sent", replica.address, held, self.allowed)
        elif right and self.certain and not (replica.harmed or replica.written):
            why = replica.state.not_ready()
            require(False, "a replica stays ready unless the fleet has moved on", replica.address, held, why)

    def _note_success(self, replicas):
        stamps = [replica.state.record.stamp for replica in replicas]
        whole = [order(stamp) for stamp in stamps if stamp.width >= len(self._world.replicas)]
        self._last_success = max([*whole, self._last_success or (0, 0)])

    @staticmethod
    def _written(update, content):
        return [update.lora.name] if update.HasField("lora") else NAMES if update.previous else content.names
