"""The end of a schedule: the faults stop, the fleet is judged at rest, and one more update must heal it."""

import functools

from omnictl.deadline import Deadline
from omnictl.transaction import LEASE_SECONDS
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import weight_service_pb2 as pb
from tests.simulation.kernel import require
from tests.simulation.network import Weather
from tests.simulation.oracle import ADAPTERS
from tests.simulation.worker import NAMES


def calm_down(world):
    """Ends the faults, and waits for what they have left under way."""
    kernel = world.kernel
    world.stormy, world.failure_rate, world.slowness = False, 0.0, 0.0
    world.network.weather = Weather()
    for replica in world.replicas.values():
        replica.wake_requests()
    calm_at = kernel.now
    while (
        world.network.cuts
        or world.network.quiet_at > kernel.now + 0.01
        or not all(map(_idle, world.replicas.values()))
        or any(writer.process.frozen for writer in world.writers)
        or (world.gateway and (world.gateway.process.dead or world.gateway.process.frozen))
    ):
        kernel.block(2.3)
        require(
            kernel.now < calm_at + 100 + LEASE_SECONDS,
            "5: leases and faults end",
            *map(_why, world.replicas.values()),
        )


def check_at_rest(world):
    for outsider in world.outsiders:
        outsider.process.dead = outsider.process.dead or world.kernel.chance(0.5)
    kept = _survey(world)
    for replica in world.replicas.values():
        written = {content for worker in replica.ranks for content in worker.weights.values()}
        files = {content.number for content in world.files.values()}  # a replica may load these by itself
        require(written <= world.committed | files, "2: refused means untouched", written)
        require(replica.whole() or not replica.ready, "3: a mixed model is not ready", replica.address)
        if kept and not world.confused:
            world.oracle.check(replica)
            world.seen["judged"] += 1
        world.seen["ready" if replica.ready else "not ready"] += 1
        world.seen.update(pb.UpdateState.Name(attempt.status.state) for attempt in replica.state._history.values())
        world.seen["lapse"] += len(replica.lapsed)
    if kept and not world.confused:
        held = [replica.contents() for replica in world.replicas.values() if replica.ready]
        require(all(one == held[0] for one in held), "ready replicas hold the same", held)


def converge(world):
    """One more update must bring every survivor to the same weights, with nothing left over."""
    replicas = world.replicas.values()
    for replica in replicas:
        if "resume" in replica.state.faults:  # it says so in its status
            replica.answer("Resume", engines.ResumeRequest(), Deadline(30))
    for writer in world.writers + world.outsiders:
        writer.process.dead = True
    writer = world.new_writer()

    def finish():
        require(writer.send(*writer.describe(NAMES, files=False)), "the survivors converge", writer.error)
        for writer.adapter in ADAPTERS:
            known = [
                lora.name for replica in replicas for lora in (*replica.state.loras.values(), *replica.state.awaited)
            ]
            if writer.adapter in known:
                update, content = writer.describe("lora", files=False)
                update.keep_previous = False
                require(writer.send(update, content), "the survivors converge", writer.error, *map(_why, replicas))

    writer.start(finish)
    while not writer.done:
        world.kernel.block(0.2)
    for replica in replicas:
        replica.request(None)
    for _ in range(20):
        world.kernel.block(0.4)
        if not (left := [thing for replica in replicas for thing in _leftovers(replica)]):
            break
    require(not left, "5: everything is released", *left)
    states = {(replica.state.header.version, replica.ready, str(replica.contents())) for replica in replicas}
    require(
        len(states) == 1 and all(replica.ready for replica in replicas),
        "the survivors converge",
        *map(_why, replicas),
    )


def _survey(world):
    """Lets the fleet's keeper, if it has one, reach every replica. Returns whether it has."""
    keepers = [writer for writer in world.writers if not writer.process.dead and writer.connections]
    if world.gateway:
        survey = world.gateway.survey
    elif keepers and keepers[-1].connections.ledger.in_charge:
        survey = functools.partial(keepers[-1].connections.survey, Deadline(600))
    else:
        return False
    for _ in range(3):  # one finds a silent replica, the next reads it, and the last sees what it has loaded
        survey()
        if _all_agree(world):
            break
        world.kernel.block(0.01)
        while not all(map(_idle, world.replicas.values())):
            world.kernel.block(0.3)
    return True


def _all_agree(world):
    stamps = [replica.state.record.stamp for replica in world.replicas.values()]
    return all(stamp == stamps[0] for stamp in stamps) and all(replica.ready for replica in world.replicas.values())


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
