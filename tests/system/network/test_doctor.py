"""`omnictl doctor`, run on the trainer's host."""


def test_it_says_which_transport_each_worker_gets_and_changes_nothing(world):
    engines = [world.engine(host) for host in world.hosts[:2]]
    trainer = world.trainer(engines)
    status, found = trainer.doctor("--json")
    near, far = found["workers"]
    assert (status, found["problems"], found["warnings"]) == (0, [], [])
    assert (near["replica"], near["transport"]) == (engines[0].address(), "shm") and "trainer's host" in near["why"]
    assert (far["replica"], far["transport"]) == (engines[1].address(), "gloo") and "NVIDIA GPU" in far["why"]
    assert near["staging_bytes"] and far["staging_bytes"]
    status, printed = trainer.doctor()
    assert status == 0 and "gloo" in printed and "would reach 2 workers" in printed
    assert all(engine.serves(0) for engine in engines)


def test_it_names_a_replica_and_a_worker_that_cannot_be_reached(world):
    home, far = world.hosts[:2]
    engine, absent = world.engine(far), f"{far.ipv4}:1"
    worker = world.trainer([engine]).fleet("status").replicas[0].message.workers[0].address
    rule = f"to {far.ipv4} ipproto tcp dport {worker.rpartition(':')[2]} prohibit"
    home.shell(f"ip rule add {rule}")
    world.callback(home.shell, f"ip rule del {rule}")
    status, found = world.trainer([engine, absent], wait=False).doctor("--json")
    assert status == 1 and found["workers"][0]["transport"] == ""
    first, second = found["problems"]
    assert first.startswith(f"{absent}: unreachable") and f"does not answer on {worker}" in second


def test_it_measures_each_route_and_names_a_relay_that_cannot_be_used(world):
    first, slow = engines = world.engines(2)
    slow.host.limit(40)
    world.callback(slow.host.limit, None)
    first.host.shell(f"ip route add prohibit {slow.host.ipv4}")
    world.callback(first.host.shell, f"ip route del prohibit {slow.host.ipv4}")
    status, found = world.trainer(engines).doctor("--json")
    fast, limited = (worker["bytes_per_second"] for worker in found["workers"])
    assert status == 0 and fast > 0 and 0 < limited < 1.2 * 40e6 / 8
    [warning] = found["warnings"]
    assert warning.startswith(slow.address()) and f"{first.address()}: stage 0 rank 0 cannot relay" in warning


def test_pods_that_share_a_node_divide_its_memory(world):
    pods = [world.engine(host, env={"POD_NAME": f"pod-{host.number}"}) for host in world.hosts[1:3]]
    for pod in pods:
        pod.pretend_node_free(1 << 30)
    _, found = world.trainer(pods).doctor("--json")
    assert len({worker["host"] for worker in found["workers"]}) == 2
    assert [worker["staging_bytes"] for worker in found["workers"]] == [256 << 20] * 2


def test_it_warns_of_settings_releases_and_memory(world):
    settings = {"NCCL_PROTO": "Simple", "NCCL_DEBUG": "WARN", "NCCL_SOCKET_PSK": "not to be shown"}
    odd, plain = world.engine(world.hosts[1], env=settings), world.engine(world.hosts[2])
    odd.pretend(host_free=1 << 20, release="0.0.1")
    status, found = world.trainer([odd, plain]).doctor("--json")
    assert status == 0 and len(found["warnings"]) == 4
    for words in ("has torch 0.0.1", "NCCL_PROTO is Simple there and unset here", "1,048,576 bytes", "releases of"):
        assert any(words in warning and odd.address() in warning for warning in found["warnings"]), words
