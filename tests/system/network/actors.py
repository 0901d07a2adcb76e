"""An embedded engine and a trainer, each for an `Actor` to run."""

import contextlib
import io
import itertools
import json
import os
import socket
import threading
import time

import torch

import omnictl
from omnictl import cli
from omnictl.gateway.server import Gateway
from omnictl.settings import Settings
from omnictl.transport import host_memory, network
from omnictl.transport.base import use_device
from omnictl.transport.pair import Pair
from omnictl.worker import peer
from omnictl.worker.peer_offer import PeerOffer
from tests.system.network.hosts import DEADLINE, Host

TOKEN = "the-token-of-these-tests"
LAYERS, WIDTH = 8, 512
SIZE = LAYERS * WIDTH * WIDTH * 4
#: Options for each way in.
WAYS = {"staged": {}, "streamed": {"max_staging_bytes": SIZE // 8}}


def weights(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return {f"{layer}.weight": torch.randn(WIDTH, WIDTH, generator=generator).to(device) for layer in range(LAYERS)}


def mark(tensors):
    """Differs if any tensor is another seed's, at its start or at its end."""
    return tuple(value for tensor in tensors for value in tensor.view(-1)[[0, -1]].tolist())


class Engine:
    """It steps all the time, and notes what it served."""

    def __init__(self, listen, device="cpu", peers=False):
        use_device(torch.empty(0, device=device).device)
        if pod := os.environ.get("POD_NAME"):
            socket.gethostname = lambda: pod
        peer.BUCKET_BYTES = dict.fromkeys(peer.BUCKET_BYTES, SIZE // 16)
        self._model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, False, device) for _ in range(LAYERS)))
        self._model.load_state_dict(weights(0))
        self._server = omnictl.serve(self._model, listen=listen, token=TOKEN, peers=peers)
        self._served, self._steps = set(), 0
        threading.Thread(target=self._generate, daemon=True).start()

    def address(self):
        return self._server.address

    def steps(self):
        return self._steps

    def serves(self, seed):
        with self._server.step():
            return all(
                torch.equal(self._model.state_dict()[name].cpu(), tensor) for name, tensor in weights(seed).items()
            )

    def served_any(self, seed):
        return mark(weights(seed).values()) in self._served

    def served_only(self, *seeds):
        return self._served <= {mark(weights(seed).values()) for seed in seeds}

    def answer(self, adapter):
        with self._server.step(adapter), torch.no_grad():
            return self._model[0](torch.ones(WIDTH, device=self._model[0].weight.device)).tolist()

    def pairs(self):
        return _pairs()

    def note_transports(self):
        self._transports, connect = set(), Pair.connect

        def noting(pair, handshake):
            self._transports.add(pair.name)
            connect(pair, handshake)

        Pair.connect = noting

    def transports(self):
        return self._transports

    def gpus_with_a_context(self):
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

    def received_bytes(self):
        with open("/proc/self/net/dev") as counters:
            return next(int(line.split()[1]) for line in counters if "eth0:" in line)

    def pretend_device_free(self, size):
        torch.cuda.mem_get_info = lambda _device: (size, size)

    def pretend(self, host_free, release):
        host_memory.available = lambda: host_free
        torch.__version__ = self._server._engine.version = release

    def pretend_node_free(self, size):
        host_memory.node_free = lambda: size

    def strike_while_serving_a_peer(self, number):
        """It sends itself the signal once a few buckets have left."""
        pack, packs = PeerOffer.pack, itertools.count()

        def striking(offer, shards, size):
            if next(packs) == 5:
                os.kill(os.getpid(), number)
            return pack(offer, shards, size)

        PeerOffer.pack = striking

    def not_ready(self):
        with omnictl.connect(self.address(), token=TOKEN) as own:
            return own.status().replicas[0].not_ready

    def refuse_writes(self):
        """Its next write raises at the second bucket."""
        from omnictl.worker.write import Write

        apply, calls = Write._apply, iter([True, False])

        def failing(write, bucket):
            if not next(calls, True):
                raise RuntimeError("a fault in the engine")
            apply(write, bucket)

        Write._apply = failing

    def _generate(self):
        while True:
            with contextlib.suppress(omnictl.Error), self._server.step():
                self._served.add(mark(self._model.parameters()))
                self._steps += 1
            time.sleep(0.01)


class Keeper:
    """A gateway, which keeps the fleet's record once the trainer has gone."""

    def __init__(self, addresses):
        self._gateway = Gateway(addresses, Settings(listen="127.0.0.1:0", token=TOKEN))

    def address(self):
        return self._gateway.address


class Trainer:
    def __init__(self, addresses, device="cpu"):
        self._addresses, self._device = addresses, device
        self._fleet = omnictl.connect(*addresses, token=TOKEN, timeout=DEADLINE)
        self._formed, self._mesh = [], None
        for kind in network.LARGEST_BUCKET:  # so that a small update has a middle
            network.LARGEST_BUCKET[kind] = SIZE // 16
        connect = Pair.connect

        def noting(pair, handshake):
            self._formed.append(pair)
            connect(pair, handshake)

        Pair.connect = noting

    def update(self, seed, fault=None, iterable=False, **options):
        """`fault` is a pid and a signal for it, or a command, for when a quarter has been sent."""
        faults = [fault] if fault else []

        def progress(done, total):
            if faults and done >= (total or SIZE) // 4:
                self._inject(faults.pop())

        tensors = self._tensors(seed)
        report = self._fleet.update_weights(
            iter(tensors.items()) if iterable else tensors, progress=progress, **options
        )
        assert not faults
        return report

    def join(self, folder, rank, size):
        """Makes it one rank of a trainer whose tensors are sharded by row."""
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
        self._mesh = torch.distributed.init_device_mesh(self._device, (size,))

    def update_a_little(self, seed, **options):
        """Sends the weights of `seed`, but for one element in each tensor."""
        tensors = weights(seed, self._device)
        for tensor in tensors.values():
            tensor[1, 1] += 1
        report = self._fleet.update_weights(tensors, **options)
        assert self._fleet.verify(tensors).ok
        return report

    def prepare(self, seed, **options):
        self._block = contextlib.ExitStack()
        self._prepared = self._block.enter_context(self._fleet.prepare(weights(seed, self._device), **options))

    def commit(self):
        with self._block:
            return self._prepared.commit()

    def fleet(self, method, *args, **kwargs):
        return getattr(self._fleet, method)(*args, **kwargs)

    def ready(self):
        return [replica.ready for replica in self._fleet.status().replicas]

    def idle(self):
        """Whether every replica answers, and none has an update open."""
        replicas = [replica.message for replica in self._fleet.status().replicas]
        return all(replica.started and not replica.active_update_id for replica in replicas)

    def add_lora(self, seed, **options):
        """Returns the report, and what the adapter adds to the first layer's answer."""
        generator = torch.Generator().manual_seed(seed)
        a, b = torch.randn(4, WIDTH, generator=generator), torch.randn(WIDTH, 4, generator=generator)
        tensors = {"0.lora_A.weight": a.to(self._device), "0.lora_B.weight": b.to(self._device)}
        config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["0"]}
        return self._fleet.add_lora("policy", tensors, config=config, **options), (b @ a).sum(1).tolist()

    def doctor(self, *words):
        """The exit status and what it printed."""
        os.environ["OMNICTL_TOKEN"] = TOKEN
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = cli.main(["doctor", "--to", ",".join(self._addresses), *words])
        return status, json.loads(printed.getvalue()) if "--json" in words else printed.getvalue()

    def pairs_formed(self):
        return len(self._formed)

    def abort_pairs(self):
        for pair in self._formed:
            assert pair.close()

    def start_default_group(self, env):
        os.environ.update(env)
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    def default_group_works(self):
        torch.distributed.all_reduce(value := torch.ones(1))
        return value.item() == 1

    def pairs(self):
        return _pairs()

    def seconds_since_fault(self):
        return time.monotonic() - self._fault_time

    def _tensors(self, seed):
        from torch.distributed.tensor import DTensor, Shard

        tensors, mesh = weights(seed, self._device), self._mesh
        if mesh is None:
            return tensors
        shards = {name: tensor.chunk(mesh.size())[mesh.get_local_rank()] for name, tensor in tensors.items()}
        whole = {"shape": torch.Size((WIDTH, WIDTH)), "stride": (WIDTH, 1)}
        return {name: DTensor.from_local(shard, mesh, [Shard(0)], **whole) for name, shard in shards.items()}

    def _inject(self, fault):
        self._fault_time = time.monotonic()
        if isinstance(fault, str):
            Host().shell(fault)
        else:
            os.kill(*fault)


def _pairs():
    """How many are open. Each has a thread."""
    return sum(thread.name in ("omnictl-gloo", "omnictl-nccl") for thread in threading.enumerate())
