"""A user's program around an `sglang.Engine`: python -m tests.engines.sglang.host ADDRESS PORT OPTIONS.

It has one thread, so the engine's event loop stands still between two calls. A POST to /NAME calls that method.
"""

import asyncio
import json
import signal
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import omnictl
from tests.conformance.methods import METHODS


class GrpcRequest:
    headers = {}  # noqa: RUF012

    async def is_disconnected(self):
        return False


class Host:
    def __init__(self, address, options):
        import sglang

        self.address = address
        self.engine = sglang.Engine(**options)

    def built(self):
        return True

    def attach(self, listen=None):
        self.replica = omnictl.attach(self.engine, listen=listen or self.address, methods=METHODS)

    def detach(self):
        self.replica.close()

    def attach_while_paused(self):
        from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput

        tokenizer, run = self.engine.tokenizer_manager, self.engine.loop.run_until_complete
        run(tokenizer.pause_generation(PauseGenerationReqInput(mode="in_place")))
        try:
            self.attach()
        finally:
            run(tokenizer.continue_generation(ContinueGenerationReqInput()))

    def attach_where_requests_are_kept_another_way(self):
        with mock.patch.object(self.engine.tokenizer_manager, "_init_req_state"):
            self.attach()

    def attach_after_shutdown(self):
        self.engine.shutdown()
        self.attach()

    def generate(self, **body):
        return self.engine.generate(**body)

    def stream(self, **body):
        return list(self.engine.generate(**body, stream=True))[-1]

    def generate_for_grpc(self, **body):
        """As the server behind 0.5's --grpc-port calls the tokenizer manager."""
        from sglang.srt.managers.io_struct import GenerateReqInput

        outputs = self.engine.tokenizer_manager.generate_request(GenerateReqInput(**body), request=GrpcRequest())
        return self.engine.loop.run_until_complete(anext(outputs))

    def attach_storage(self):
        self.engine.loop.run_until_complete(self.engine.tokenizer_manager.attach_hicache_storage("file"))

    def call(self, method, **kwargs):
        return getattr(self.engine, method)(**kwargs)

    def rpc(self, method, **kwargs):
        self.engine.collective_rpc(method, **kwargs)

    def update_between_calls(self, path, body):
        """As a colocated trainer does, on the thread that generates."""
        with omnictl.connect(self.address) as fleet:
            before = self.engine.generate(**body)
            fleet.update_weights(path)
            return [before, self.engine.generate(**body)]

    def attach_while_generating(self, path, body):
        """From a coroutine, with a request running that the gate never saw."""

        async def scenario():
            outputs = await self.engine.async_generate(**body, stream=True)
            await anext(outputs)
            self.attach()
            with omnictl.connect(self.address) as fleet:
                await asyncio.to_thread(fleet.update_weights, path)
            return [[output async for output in outputs][-1], await self.engine.async_generate(**body)]

        return self.engine.loop.run_until_complete(scenario())


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, reply = 200, getattr(self.server.host, self.path[1:])(**arguments)
        except omnictl.Error as error:
            status, reply = getattr(error, "status_code", 400), f"{error.reason}: {error}"
        # SGLang's first request hands this signal to its event loop, which is not running now.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(self.server.host.engine.shutdown()))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    request_queue_size = 64


if __name__ == "__main__":
    address, port, options = sys.argv[1:]
    host = Host(address, json.loads(options))
    server = Server(("127.0.0.1", int(port)), Handler)
    server.host = host
    server.serve_forever()
