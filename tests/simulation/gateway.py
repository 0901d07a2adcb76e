"""The real gateway, on the simulated network."""

import threading

from omnictl.deadline import DEFAULT_SECONDS, Deadline
from omnictl.gateway.service import Service
from omnictl.ledger import Ledger
from omnictl.members import SURVEY_SECONDS, Members
from tests.simulation.kernel import Process, repeat
from tests.simulation.network import Peer

ADDRESS = "gateway:1"
_NEVER = threading.Event()


class Gateway:
    def __init__(self, world):
        self.process = Process(ADDRESS)
        peers = [Peer(world.network, self.process, address) for address in world.replicas]
        self.members = Members(lambda: peers, world.oracle.watched(Ledger(0, gateway=True)))
        self._service = Service(self.members, _NEVER)
        world.network.servers[ADDRESS] = self
        world.kernel.spawn(self.process, self.survey)
        repeat("survey", SURVEY_SECONDS, self.survey, _NEVER, self.process)

    def survey(self):
        self.members.survey(Deadline(DEFAULT_SECONDS))

    def answer(self, method, request, deadline):
        return getattr(self._service, method)(request, deadline)
