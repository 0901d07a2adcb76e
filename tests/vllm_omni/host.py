"""A user's program: it builds `AsyncOmni` engines, one at a time, and attaches omnictl to them.

A test calls `HostProcess.run(function, ...)`, and the program calls `function(host, ...)`.
"""

import asyncio
import inspect
import shutil
import sys
import tempfile
import threading
from multiprocessing.managers import BaseManager
from pathlib import Path

import omnictl
from tests.conformance import METHODS, EngineProcess
from tests.vllm_omni import cold


class Host:
    def __init__(self):
        self.loop = asyncio.new_event_loop()
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def run(self, function, *args, **kwargs):
        try:
            result = function(self, *args, **kwargs)
            if inspect.iscoroutine(result):
                return asyncio.run_coroutine_threadsafe(result, self.loop).result()
            return result
        except omnictl.Error as error:
            raise omnictl.Error(error.reason, str(error)) from None  # A subclass would make the test import vLLM.

    def build(self, model, **options):
        from vllm.plugins import load_general_plugins
        from vllm_omni.entrypoints.async_omni import AsyncOmni

        load_general_plugins()  # For the test platform's pipelines.
        self.omni = AsyncOmni(model=str(model), **{"dtype": "float32", "enforce_eager": True, **options})

    async def attach(self, methods=METHODS):
        self.replica = omnictl.attach(self.omni, listen="127.0.0.1:0", methods=methods)
        return self.replica.address

    async def end(self):
        if replica := vars(self).pop("replica", None):
            replica.close()
        vars(self).pop("omni").shutdown()

    async def paint(self, steps=cold.STEPS, adapter=None, path="omnictl"):
        return await cold.paint(self.omni, steps, named(adapter, path))

    async def through_stages(self, prompt, tokens, adapter=None, steps=None):
        """The last output of each stage. Without `steps`, the request stops before the diffusion stage."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        greedy = {"temperature": 0, "ignore_eos": True, "logprobs": 0, "output_kind": RequestOutputKind.FINAL_ONLY}
        outputs = self.omni.generate(
            {"prompt_token_ids": prompt, "picture": cold.PROMPT},
            sampling_params_list=[*(SamplingParams(max_tokens=n, **greedy) for n in tokens), cold.painting(steps)],
            output_modalities=["text", "image"] if steps else ["text"],
            lora_request=named(adapter),
        )
        return {output.stage_id: _plain(output) async for output in outputs}


def named(adapter, path="omnictl"):
    from vllm.lora.request import LoRARequest

    return adapter and LoRARequest(adapter, 1, path)


def _plain(output):
    import numpy as np

    if output.final_output_type == "image":
        return np.asarray(output.images[0]) if output.images else None
    [sample] = output.outputs
    steps = zip(sample.token_ids, sample.logprobs or (), strict=False)
    return list(sample.token_ids), [step[token].logprob for token, step in steps]


class _Link(BaseManager):
    pass


_Link.register("host")


class HostProcess(EngineProcess):
    def __init__(self, log, env=None):
        self._folder = tempfile.mkdtemp()  # A socket's path must be short.
        socket = Path(self._folder, "host")
        super().__init__([sys.executable, "-m", __name__, socket], log, env)
        self._link, self._socket, self._host = _Link(str(socket), b"test"), socket, None

    def run(self, function, *args, **kwargs):
        if self._host is None:
            self.wait_until(self._socket.exists)
            self._link.connect()
            self._host = self._link.host()
        return self._host.run(function, *args, **kwargs)

    def stop(self):
        super().stop()
        shutil.rmtree(self._folder, ignore_errors=True)


def main(socket):
    host = Host()
    _Link.register("host", lambda: host, exposed=["run"])
    _Link(socket, b"test").get_server().serve_forever()


if __name__ == "__main__":
    from tests.vllm_omni import host  # So that the tests' functions get the class that they name.

    host.main(sys.argv[1])
