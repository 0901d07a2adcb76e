"""An `sglang.Engine` for one of `tests.helpers.families`."""

import contextlib
import os
from unittest import mock

import torch

import omnictl
from tests import models
from tests.conformance import LanguageSubject
from tests.conformance.families import HELD, FamilySubject
from tests.engines.sglang.subject import ADAPTERS, COMMON, completion, sampling, warm
from tests.engines.vllm.program import Program, ProgramProcess
from tests.helpers import families


class Host(Program):
    def build(self, options):
        import sglang

        self.engine = sglang.Engine(**options)
        self.replica = omnictl.attach(self.engine, listen="127.0.0.1:0", methods=[HELD])
        return self.replica.address

    def generate(self, prompt, tokens, adapter):
        body = {"input_ids": prompt, "sampling_params": sampling(tokens), "return_logprob": True}
        return self.engine.generate(**body, lora_path=adapter)


class Family(FamilySubject, LanguageSubject):
    def generate(self, prompt, tokens, adapter):
        return completion(self.process.run(Host.generate, prompt, tokens, adapter))


@contextlib.contextmanager
def attached(log, family, env, options, weights="a"):
    dtype, on_cpu = getattr(torch, options["dtype"]), options.get("device") == "cpu"
    model = str(families.checkpoint(family, weights, dtype))
    if family == "gemma3" and options.get("enable_lora", True):  # SGLang cannot adapt its scaled embedding.
        options = {**options, "lora_target_modules": models.ATTENTION}
    with mock.patch.dict(os.environ, env):  # SGLang picks its platform as it is imported.
        process = ProgramProcess(Host, log, env, warm() if on_cpu else None)
    with process:
        subject = Family(
            process.run(Host.build, {**COMMON, **ADAPTERS, **options, "model_path": model}), process, family
        )
        subject.dtype = dtype
        yield subject
