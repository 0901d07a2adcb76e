"""What happens to a fleet beside its updates: faults, restarts, and an operator's pauses and sleeps."""

import contextlib

from omnictl.deadline import Deadline
from omnictl.errors import Error
from omnictl.v1 import engine_service_pb2 as engines
from omnictl.v1 import weight_service_pb2 as pb
from tests.simulation.gateway import ADDRESS, Gateway
from tests.simulation.network import SILENCE
from tests.simulation.worker import NAMES

VICTIMS = ("writer", "replica", "worker", "gateway")
FAULTS = ("kill", "freeze", "cut")


def strike(world, fault, victim):
    kernel, random = world.kernel, world.kernel.random
    if not (world.stormy and world.writers):
        return
    if victim == "gateway" and not world.gateway:
        fault, victim = "kill", "replica"
    replica, writer = random.choice(list(world.replicas.values())), world.writers[-1]
    caller = world.gateway.process if world.gateway else writer.process
    worker, seconds = random.choice(replica.ranks), random.choice([0.5, 8, 30])
    processes = {
        "writer": [writer.process],
        "replica": [replica.process, *(rank.process for rank in replica.ranks if fault == "kill")],
        "worker": [worker.process],
        "gateway": [caller],
    }[victim]
    kernel.note("FAULT:", fault, processes[0].name, seconds)
    world.seen[f"{fault} {victim}"] += 1
    if fault == "cut":
        pair = {
            "worker": (replica.address, worker.process.name),
            "replica": (caller.name, replica.address),
        }.get(victim, (writer.process.name, ADDRESS if world.gateway else replica.address))
        world.network.cuts.add(pair)
        kernel.after(seconds, kernel.outside, world.network.cuts.discard, pair)
        return
    for process in processes:
        if fault == "kill":
            process.dead = True
            world.network.hang_up(process, 0.001)
        else:
            process.frozen = True
            world.were_frozen.add(process)
            kernel.after(seconds, kernel.outside, kernel.thaw, process)
            if seconds > SILENCE:
                world.network.hang_up(process, SILENCE)
    if fault != "kill":
        return
    if victim == "writer":
        _restart_writer(world, writer)
    elif victim == "gateway":
        world.gateway_was_lost = True
        kernel.after(min(seconds, 8), kernel.outside, _restart_gateway, world, world.gateway)
    else:
        kernel.after(seconds, kernel.outside, restart, world, replica)


def _restart_writer(world, dead):
    if dead.done:
        return
    writer = world.new_writer(adapter=dead.adapter)
    if world.side_by_side:
        writer.start(writer.train_adapter, 1)
        return
    writer.start(*((writer.train_in_good_weather, 1) if world.good_weather else (writer.train, 1)))


def _restart_gateway(world, dead):
    if world.gateway is dead:
        world.kernel.note("the gateway restarts")
        world.gateway = Gateway(world)


def restart(world, replica):
    """The replica that takes its place may be slow to start, or may have served another run."""
    kernel = world.kernel
    if world.replicas[replica.address] is not replica:
        return
    kernel.note(replica.address, "restarts")
    for process in (replica.process, *(worker.process for worker in replica.ranks)):
        process.dead = True
        world.network.hang_up(process, 0.001)
    if len(world.replicas) > 1 and kernel.chance(0.2):
        world.start_replica(replica.address)
        _bring_from_another_run(world, world.replicas[replica.address])
    else:
        world.start_replica(replica.address, kernel.random.choice([0, 0, 6]))


def _bring_from_another_run(world, replica):
    """That run had a higher version, and may have used the same ids."""
    content, world.meddled = world.new_content(NAMES), True
    world.seen["another run"] += 1
    world.save(str(content), content)
    world.committed.add(content.number)
    update = pb.Update(update_id=world.kernel.random.choice(["w0.2", "other"]), version=50, path=str(content))

    def load():
        with contextlib.suppress(Error):
            replica.answer("UpdateWeights", pb.UpdateWeightsRequest(update=update), Deadline(60))

    world.kernel.spawn(replica.process, load)


def operate(world, replica):
    """Pauses a replica or puts it to sleep for a while, whatever the writers are doing."""
    kernel, random = world.kernel, world.kernel.random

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
        world.seen["sleep" if sleeps else "pause"] += 1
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
