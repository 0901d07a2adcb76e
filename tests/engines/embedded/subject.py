"""`omnictl serve` on a tiny language model."""

import contextlib
import sys
from pathlib import Path

import omnictl
from tests import models
from tests.conformance import METHODS, Aborted, Completion, EngineProcess, LanguageSubject, Refused, free_port

STATUSES = {"NOT_READY": 503, "ASLEEP": 503, "UNKNOWN_ADAPTER": 404}


class EmbeddedSubject(LanguageSubject):
    slow_tokens = 24

    def generate(self, prompt, tokens, adapter):
        options = {"max_new_tokens": tokens, "adapter": adapter, "ignore_eos": True}
        try:
            with omnictl.connect(self.address) as engine:
                [result] = engine.call("generate", args=(prompt,), kwargs=options, check=False)
            if result.error:
                raise result.error
        except omnictl.Error as error:
            if error.reason == "ABORTED":
                raise Aborted(str(error)) from None
            if error.reason in STATUSES:
                raise Refused(STATUSES[error.reason], str(error)) from None
            raise
        return Completion(result.value["tokens"], result.value["logprobs"], result.value["version"])


@contextlib.contextmanager
def start(folder, kind="llama"):
    address = f"127.0.0.1:{free_port()}"
    argv = [Path(sys.prefix, "bin", "omnictl"), "serve", models.checkpoint(kind, "a"), "--listen", address]
    argv += [word for method in METHODS for word in ("--method", method)]
    with EngineProcess(argv, Path(folder, "embedded.log")) as process:
        subject = EmbeddedSubject(address, process, kind)
        process.wait_until(subject.ready)
        yield subject
