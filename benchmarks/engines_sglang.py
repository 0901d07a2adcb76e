"""omnictl beside SGLang's own ways to load weights and adapters, on one idle `sglang.Engine` a model.

    python -m benchmarks.engines_sglang [smollm2 | moe | FOLDER]... [--rounds N] [--out FILE]

Without a GPU it needs the test platform (tests/platforms/sglang/install.sh).

SGLang's pause is its calls without the serialising, which can come before them. omnictl's is its closed gate or
its messages to the scheduler, whichever is longer: an adapter is loaded with the gate open, but holds up a step.
SGLang's figures leave out freeing the replaced adapter. Both sides' leave out filling a slot, at the first request.
"""

import functools
import itertools
import os
import sys
import time

import omnictl
from benchmarks.engines import DEVICE, LORA, RANK, Versions, figures, main, ratio, turns

CPU = {"device": "cpu", "attention_backend": "torch_native", "lora_backend": "torch_native", "sleep_on_idle": True}
GPU = {"attention_backend": "triton", "sampling_backend": "pytorch", "lora_backend": "triton"}
BUCKET = "flattened_bucket"


class Own:
    """SGLang's ways. Each takes the index of a version, and returns its pause."""

    def __init__(self, engine, versions):
        self.engine, self.folders = engine, versions.adapter_folders
        self.names = map("own-{}".format, itertools.count())
        # Its serialiser moves CPU tensors into shared memory, so this side has its own.
        self.weights, self.adapters = (
            [{name: tensor.clone() for name, tensor in one.items()} for one in both]
            for both in (versions.weights, versions.adapters)
        )
        self.adapter = self.loaded = None

    def ways(self, case):
        if case == "adapter_from_folder":
            return {"load_lora_adapter": self.adapter_from_folder}
        method = getattr(self, case)
        return {"from_tensors": functools.partial(method, None), BUCKET: functools.partial(method, BUCKET)}

    def weights_from_memory(self, load_format, index):
        from sglang.srt.managers.io_struct import UpdateWeightsFromTensorReqInput

        serialised = serialise(list(self.weights[index].items()), load_format)
        request = UpdateWeightsFromTensorReqInput(serialized_named_tensors=serialised, load_format=load_format)
        engine, start = self.engine, time.perf_counter()
        engine.begin_weight_update()
        done, message = engine.loop.run_until_complete(engine.tokenizer_manager.update_weights_from_tensor(request))
        engine.end_weight_update()
        assert done, message
        return time.perf_counter() - start

    def adapter_from_memory(self, load_format, index):
        from sglang.srt.managers.io_struct import LoadLoRAAdapterFromTensorsReqInput

        request = LoadLoRAAdapterFromTensorsReqInput(
            lora_name=next(self.names),
            config_dict=LORA,
            serialized_named_tensors=serialise(self.adapters[index], load_format),
            load_format=load_format,
        )
        load = self.engine.tokenizer_manager.load_lora_adapter_from_tensors(request)
        return self._load(request.lora_name, lambda: self.engine.loop.run_until_complete(load))

    def adapter_from_folder(self, index):
        name = next(self.names)
        return self._load(name, lambda: self.engine.load_lora_adapter(name, str(self.folders[index])))

    def _load(self, name, call):
        start = time.perf_counter()
        result = call()
        assert result.success, result.error_message
        self.loaded = name
        return time.perf_counter() - start

    def tidy(self):
        if self.adapter not in (None, self.loaded):
            self.engine.unload_lora_adapter(self.adapter)
        self.adapter = self.loaded


def serialise(tensors, load_format):
    from sglang.srt.utils import MultiprocessingSerializer
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    if load_format:
        bucket = FlattenedTensorBucket(list(dict(tensors).items()))
        tensors = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
    return [MultiprocessingSerializer.serialize(tensors)]


class Ours:
    """omnictl's ways, in the same form."""

    adapter = "policy"

    def __init__(self, fleet, versions, channel):
        self.fleet, self.versions, self.report, self.busy = fleet, versions, None, 0.0
        channel.call = functools.partial(self._timed, channel.call)

    def weights_from_memory(self, index):
        return self._pause(self.fleet.update_weights, self.versions.weights[index])

    def adapter_from_memory(self, index):
        return self._pause(self.fleet.add_lora, self.adapter, self.versions.adapters[index], config=LORA)

    def adapter_from_folder(self, index):
        folder = omnictl.OnEngine(str(self.versions.adapter_folders[index]))
        return self._pause(self.fleet.add_lora, self.adapter, folder)

    def _pause(self, call, *args, **kwargs):
        self.busy = 0.0
        self.report = call(*args, **kwargs)
        return max(self.busy, self.report.pause_seconds)

    def _timed(self, call, *args, **kwargs):
        start = time.perf_counter()
        try:
            return call(*args, **kwargs)
        finally:
            self.busy += time.perf_counter() - start

    def tidy(self):
        """The replica frees a replaced adapter by itself."""


def answer(engine, adapter):
    sampling = {"temperature": 0, "max_new_tokens": 2, "ignore_eos": True}
    reply = engine.generate(input_ids=[5, 9, 17, 33], sampling_params=sampling, return_logprob=True, lora_path=adapter)
    time.sleep(0.5)  # SGLang's own update fails while the overlap scheduler still holds the last step.
    return reply["meta_info"]["output_token_logprobs"]


def measure(engine, side, case, way, rounds):
    """Changes the version every round. Returns the figures, and the engine's answers with each version."""
    calls, pauses, answers = [], [], []
    for turn in turns(rounds):
        start = time.perf_counter()
        pauses.append(way(turn % 2))
        calls.append(time.perf_counter() - start)
        side.tidy()
    for index in range(2):
        way(index)
        side.tidy()
        answers.append(answer(engine, side.adapter if case.startswith("adapter") else None))
    found = figures(calls, pauses, getattr(side, "report", None) if case.startswith("weights") else None)
    print(type(side).__name__, case, found, file=sys.stderr, flush=True)
    return found, answers


def compare(path, root, rounds):
    # torch's TCP rendezvous listens on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{root}/rendezvous"
    if DEVICE == "cpu":
        from sglang_testcpu import environment

        os.environ.update(environment(root))
    import sglang

    sizes = {"context_length": 256, "max_total_tokens": 1024, "max_running_requests": 4}
    lora = {"enable_lora": True, "max_lora_rank": RANK, "lora_target_modules": LORA["target_modules"]}
    options = {"dtype": "bfloat16", "skip_tokenizer_init": True, "host": "127.0.0.1", "disable_cuda_graph": True}
    cases, versions = ("weights_from_memory", "adapter_from_memory", "adapter_from_folder"), Versions(path, root)
    with sglang.Engine(model_path=path, **sizes, **lora, **options, **(CPU if DEVICE == "cpu" else GPU)) as engine:
        # SGLang's ways come first, because an attached engine refuses its updates.
        own = Own(engine, versions)
        theirs = {
            case: {name: measure(engine, own, case, way, rounds) for name, way in own.ways(case).items()}
            for case in cases
        }
        with omnictl.attach(engine, listen="127.0.0.1:0") as replica, omnictl.connect(replica.address) as fleet:
            side = Ours(fleet, versions, replica._shim._channel)
            ours = {case: measure(engine, side, case, getattr(side, case), rounds) for case in cases}

    result = versions.describe()
    for case, (mine, answers) in ours.items():
        for name, (_, expected) in theirs[case].items():
            assert answers == expected and answers[0] != answers[1], f"{case}: {answers} against {name}'s {expected}"
        ways = {name: found for name, (found, _) in theirs[case].items()}
        result[case] = {"sglang": ways, "omnictl": mine, "ratio": ratio(mine, *ways.values())}
    return result


if __name__ == "__main__":
    main(__doc__, "sglang", compare)
