"""A user's program around a pipeline: python -m tests.engines.sglang_omni.host ADDRESS PORT SCOUT POLICY.

It serves sglang-omni's own app. A POST to /host/NAME calls that method of `Host`.
"""

import asyncio
import sys
import uuid

import omnictl
from tests.engines.sglang.subject import OUR_METHODS

STAGES = "tests.engines.sglang_omni.stages"
_OWN = ("await_abort_before_freeing", "crash_before_the_next_message")
METHODS = (*OUR_METHODS, *(f"tests.engines.sglang_omni.methods:{name}" for name in _OWN))


def pipeline(scout, policy):
    from sglang_omni.config import FactoryArgs, PipelineConfig, StageConfig

    def llama(name, checkpoint, **more):
        arguments = FactoryArgs(checkpoint=checkpoint, name=name)
        return StageConfig(name=name, process=name, factory_path=f"{STAGES}.llama", factory=arguments, **more)

    stages = [
        StageConfig(name="entry", process="scout", factory_path=f"{STAGES}.entry", next="scout"),
        llama("scout", scout, next="policy"),
        llama("policy", policy, tp_size=2, gpu=[0, 1], terminal=True),
    ]
    return PipelineConfig(model_path=policy, name="base", stages=stages)


class Host:
    def __init__(self, runner, replica):
        self.runner, self.replica, self.coordinator = runner, replica, runner.coordinator

    async def attach(self):
        omnictl.attach(self.runner, listen="127.0.0.1:0")

    async def detach(self):
        await asyncio.to_thread(self.replica.close)

    async def admin(self, action):
        return await self.coordinator.admin(action)

    async def submit(self, prompt, metadata):
        from sglang_omni.proto import OmniRequest

        request = OmniRequest(prompt, {"max_new_tokens": 4}, metadata)
        return await self.coordinator.submit(uuid.uuid4().hex, request)

    async def submit_twice(self, prompt):
        """Under one id. The second is refused while the first runs."""
        from sglang_omni.proto import OmniRequest

        request, request_id = OmniRequest(prompt, {"max_new_tokens": 4}), uuid.uuid4().hex
        both = await asyncio.gather(
            *(self.coordinator.submit(request_id, request) for _ in "12"), return_exceptions=True
        )
        return [type(one).__name__ for one in both]

    async def open_session(self):
        from sglang_omni.proto import OmniRequest

        self.session = await self.coordinator.open_session(OmniRequest(None), stages=["entry"])

    async def close_session(self):
        await self.coordinator.close_session(self.session)

    async def sessions(self):
        return len(self.coordinator.sessions)


async def main(address, port, scout, policy):
    import fastapi
    import uvicorn
    from sglang_omni.client import Client
    from sglang_omni.pipeline.mp_runner import MultiProcessPipelineRunner
    from sglang_omni.serve.openai_api import create_app

    runner = MultiProcessPipelineRunner(pipeline(scout, policy))
    replica = omnictl.attach(runner, listen=address, methods=METHODS)
    await runner.start(timeout=480)
    host, app = Host(runner, replica), create_app(Client(runner.coordinator), model_name="base")

    @app.post("/host/{name}")
    async def call(name: str, request: fastapi.Request):
        return await getattr(host, name)(**await request.json())

    try:
        await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=int(port), log_level="warning")).serve()
    finally:
        await runner.stop()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
