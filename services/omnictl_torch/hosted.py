"""`omnictl serve MODEL`: a transformers language model that generates by collective RPC."""

from __future__ import annotations

import inspect
import math
import os
from typing import Any

import torch
import transformers

from omnictl.shim import Settings
from omnictl.shim.errors import Error, Reason
from omnictl_torch.server import Server


class HostedModel(Server):
    def __init__(self, model: str, settings: Settings, dtype: Any = None, device: Any = None) -> None:
        source = os.path.expanduser(model)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        _move(torch.empty(0), model, device)  # This refuses a bad device before the model loads.
        try:
            transformers.AutoConfig.from_pretrained(source)  # first, as its complaint is the clearest
            self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(source)
            self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype or "auto")
        except Exception as error:  # each file's reader has exceptions of its own
            cause = " ".join(str(error).split())[:500]
            raise Error(Reason.BAD_CHECKPOINT, f"cannot load {model} as a language model: {cause}") from None
        _move(self._model.eval(), model, device)
        stops = self._model.generation_config.eos_token_id
        self._stops = {*(stops if isinstance(stops, list) else [stops]), self._tokenizer.eos_token_id}
        # The logits of a whole prompt can outweigh a small model.
        takes = inspect.signature(self._model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self._cache_name = "cache" if "cache" in takes else "past_key_values"  # transformers 5 renamed it midway
        super().__init__(self._model, settings, name=str(model), requests={"generate": self.generate})

    def wait(self) -> None:
        """Returns when the server is closed."""
        self._closed.wait()

    def generate(
        self,
        prompt: str | list[int] | list[dict[str, str]],
        max_new_tokens: int = 64,
        adapter: str | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
        ignore_eos: bool = False,
    ) -> dict[str, Any]:
        """Continues a text, a chat or token ids. Each token is a step, so `in_flight` acts between two tokens."""
        if not isinstance(temperature, int | float) or not 0 <= temperature < math.inf:
            raise Error(Reason.INVALID_ARGUMENT, f"temperature must be 0 or more, not {temperature!r}")
        if not (seed is None or type(seed) is int) or not (adapter is None or isinstance(adapter, str)):
            raise Error(Reason.INVALID_ARGUMENT, f"seed is an integer and adapter a name, not {seed!r} and {adapter!r}")
        inputs = self._encode(prompt)
        self._check_length(len(inputs), max_new_tokens)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        tokens: list[int] = []
        logprobs: list[float] = []
        versions: list[int] = []
        cache = None
        with self.request(adapter), torch.no_grad():
            while len(tokens) < max_new_tokens:
                with self.step() as version:
                    ids = torch.tensor([inputs], device=self._model.device)
                    output = self._model(input_ids=ids, use_cache=True, **{self._cache_name: cache}, **self._last_only)
                    scores = output.logits[0, -1].float().log_softmax(-1).cpu()
                if temperature:
                    chances = ((scores - scores.max()).double() / temperature).softmax(-1)
                    token = int(torch.multinomial(chances, 1, generator=generator))
                else:
                    token = int(scores.argmax())
                tokens.append(token)
                logprobs.append(float(scores[token]))
                versions.append(version)
                if token in self._stops and not ignore_eos:
                    break
                cache = getattr(output, self._cache_name, None)
                inputs = [*inputs, token] if cache is None else [token]
        text = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return {"text": text, "tokens": tokens, "logprobs": logprobs, "version": versions[-1], "versions": versions}

    def _encode(self, prompt: Any) -> list[int]:
        chats = bool(self._tokenizer.chat_template)
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}] if chats else self._tokenizer.encode(prompt)
        if chats and isinstance(prompt, list) and prompt and all(isinstance(turn, dict) for turn in prompt):
            prompt = self._tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
        # On a GPU, an id out of range would poison the whole process.
        size = self._model.get_input_embeddings().num_embeddings
        if not (
            isinstance(prompt, list) and prompt and all(type(token) is int and 0 <= token < size for token in prompt)
        ):
            raise Error(
                Reason.INVALID_ARGUMENT,
                f"the prompt must be some text, a list of token ids below {size}, "
                "or a list of messages for a model with a chat template",
            )
        return prompt

    def _check_length(self, prompt: int, new: Any) -> None:
        if type(new) is not int or new < 1:
            raise Error(Reason.INVALID_ARGUMENT, f"max_new_tokens must be 1 or more, not {new!r}")
        limit = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if limit and prompt + new > limit:
            raise Error(
                Reason.INVALID_ARGUMENT, f"{prompt} prompt tokens and {new} new ones pass the model's limit of {limit}"
            )


def _move(what: Any, model: str, device: Any) -> None:
    try:
        what.to(device)
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Error(
            Reason.INVALID_ARGUMENT, f"cannot put {model} on {device} ({cause}); try another --device"
        ) from None
