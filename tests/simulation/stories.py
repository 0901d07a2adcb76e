"""One schedule: a seed picks a fleet, a gateway or none, updates, requests, other people's calls and the faults.

To replay a failure and read every step of it: python -m tests.simulation.stories SEED [SCENARIO]
"""

import functools
import sys

from tests.simulation.ending import calm_down, check_at_rest, converge
from tests.simulation.faults import FAULTS, VICTIMS, operate, restart, strike
from tests.simulation.gateway import Gateway
from tests.simulation.kernel import installed
from tests.simulation.network import Weather
from tests.simulation.oracle import ADAPTER, ADAPTERS
from tests.simulation.worker import NAMES
from tests.simulation.world import World
from tests.simulation.writer import Writer


def run(world, only_fault=None):
    """`only_fault` is a step, a fault and a victim: it strikes one plain update, and all else is well."""
    kernel, random = world.kernel, world.kernel.random
    kernel.preemption = random.choice([0, 0.02, 0.2])
    if only_fault[2] == "gateway" if only_fault else kernel.chance(0.25 if world.short else 0.4):
        world.gateway = Gateway(world)
        world.seen["gateway"] += 1
    if only_fault:
        story, faults = _plain_story, [only_fault]
    elif not world.short and len(world.replicas) > 1 and kernel.chance(0.15):
        story, faults = _story_in_good_weather, [(random.randrange(1, 300), "kill", "writer")]
        faults = faults if kernel.chance(0.5) else []
    elif not world.short and kernel.chance(0.05):
        story, faults = _adapters_in_good_weather, []
    else:
        story = _adapters_story if not world.short and kernel.chance(0.2) else _story
        count, steps = (1, 130) if world.short else (random.randrange(4), 350)
        faults = [(random.randrange(1, steps), random.choice(FAULTS), random.choice(VICTIMS)) for _ in range(count)]
        world.network.weather = Weather(*(random.choice([0, 0, 0.01, 0.06]) for _ in range(3)))
        world.failure_rate, world.slowness = random.choice([0, 0, 0.04]), random.choice([0, 0, 0.03])
        world.long_requests = random.choice([0, 0, 0, 0.15])
    for step, fault, victim in faults:
        kernel.at_step[step] = functools.partial(strike, world, fault, victim)
    world.seen["short" if world.short else "long"] += 1
    kernel.run(functools.partial(story, world), limit=3000)


def run_scenario(world, name):
    """Runs one of `SCENARIOS`. The seed picks only the fleet and the timing."""
    world.kernel.preemption = world.kernel.random.choice([0, 0.02, 0.2])
    world.kernel.run(functools.partial(SCENARIOS[name], world), limit=3000)


def _plain_story(world):
    writer = world.new_writer()
    writer.start(writer.train_plainly)
    _play_out(world)


def _story_in_good_weather(world):
    world.good_weather = True
    if world.kernel.chance(0.6):
        replica = world.kernel.random.choice(list(world.replicas.values()))
        world.kernel.spawn(replica.process, replica.request, None, 1000, delay=world.kernel.random.random() * 0.4)
        world.seen["endless request"] += 1
    writer = world.new_writer()
    writer.start(writer.train_in_good_weather, 2)
    _play_out(world)


def _story(world):
    kernel, random = world.kernel, world.kernel.random
    writer = world.new_writer()
    writer.start(writer.train, random.choice([1, 1, 2] if world.short else [1, 2, 2, 2, 3, 4]))
    often = 0.25 if world.short else 1
    if kernel.chance(0.15 * often):
        world.confused = True
        rival = world.new_writer()
        rival.start(rival.train, 1)
    for _ in range(random.choice([1, 2]) if kernel.chance(0.4 * often) else 0):
        replica = random.choice(list(world.replicas.values()))
        if not replica.operated:
            replica.operated = True
            kernel.spawn(replica.process, operate, world, replica, delay=random.random())
    if len(world.replicas) > 1 and kernel.chance(0.25 * often):
        _meddle(world, random.choice(list(world.replicas)), random.random() ** 2 * 3)
    _play_out(world)


def _adapters_in_good_weather(world):
    """One adapter is held up by a request that does not end."""
    first = world.new_writer()
    first.start(first.train_adapter_in_good_weather, 1)
    while not first.done:
        world.kernel.block(0.05)
    replica = world.kernel.random.choice(list(world.replicas.values()))
    world.kernel.spawn(replica.process, replica.request, ADAPTER, world.kernel.random.choice([0, 1000]))
    _side_by_side_with(world, first, Writer.train_adapter_in_good_weather, ADAPTERS)


def _adapters_story(world):
    first = world.new_writer()
    first.start(first.train_adapter, world.kernel.random.randrange(1, 4))
    world.kernel.block(1e-3)
    _side_by_side_with(world, first, Writer.train_adapter, ADAPTERS[1 : world.kernel.random.choice([2, 3])])


def _late_removal(world):
    """An adapter is removed and added again, while the network delivers many calls a second time, late."""
    world.network.weather = Weather(repeated=0.5)
    writer = world.new_writer()
    writer.start(writer.train_in_order, ["lora", "remove", "lora"])
    _play_out(world)


def _racing_adapters(world):
    """Writers on connections of their own commit different adapters at once, while calls get lost.

    Each needs a majority of the replicas. With fewer, two could reach no replica in common, and one update be lost.
    """
    world.side_by_side = True
    for number in range(len(world.replicas), 3):
        world.start_replica(f"r{number}:1")
    world.network.weather = Weather(lost=0.04)
    for adapter in ADAPTERS:
        writer = world.new_writer(adapter=adapter)
        writer.start(writer.train_in_order, ["lora", "lora"], 2)
    _play_out(world)


def _overwritten_base(world):
    """A partial update overwrites some of the base that the next update's delta may have."""
    writer = world.new_writer()
    writer.start(writer.train_in_order, [NAMES, NAMES[:1], NAMES])
    _play_out(world)


def _fleet_restarts(world):
    """Every replica restarts between two updates, so that only the writer knows the fleet's version."""
    writer = world.new_writer()

    def story():
        writer.train_in_order([NAMES, NAMES])
        for replica in list(world.replicas.values()):
            restart(world, replica)
        world.kernel.block(10)
        writer.train_in_order([NAMES])

    writer.start(story)
    _play_out(world)


def _side_by_side_with(world, first, story, adapters):
    world.side_by_side = True
    world.seen["side by side"] += 1
    beside = first if first.connections and world.kernel.chance(0.5) else None
    for adapter in adapters:
        writer = world.new_writer(adapter=adapter, beside=beside)
        writer.start(story, writer, world.kernel.random.choice([1, 2, 3, 3]))
    _play_out(world)


def _play_out(world):
    kernel, random = world.kernel, world.kernel.random
    while not all(writer.done or writer.process.dead for writer in world.writers + world.outsiders):
        kernel.block(random.random() * (0.2 if kernel.now < 0.8 else 6) * (3 if world.short else 1))
        world.poke(random.choice(list(world.replicas.values())))
    calm_down(world)
    check_at_rest(world)
    if not world.short and kernel.chance(0.3):  # it costs as much as the rest of a schedule
        converge(world)


def _meddle(world, address, delay):
    world.outsiders.append(outsider := Writer(world, f"outsider{len(world.outsiders)}", direct=address))
    outsider.start(outsider.meddle, delay=delay)


#: Stories that a random schedule would hardly ever tell.
SCENARIOS = {
    "late_removal": _late_removal,
    "racing_adapters": _racing_adapters,
    "fleet_restarts": _fleet_restarts,
    "overwritten_base": _overwritten_base,
}


if __name__ == "__main__":
    steps = []
    try:
        with installed():
            world = World(int(sys.argv[1]), steps)
            run_scenario(world, sys.argv[2]) if sys.argv[2:] else run(world)
    finally:
        print("\n".join(steps))
