"""The demo's model: SmolLM2 if it is at hand, else a tiny one made on the spot."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from pathlib import Path

import huggingface_hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
_PATIENCE_SECONDS = 8


def download() -> Path | None:
    """SmolLM2's folder in the hub cache, or None if it is not there and the hub cannot be reached."""
    cached = [huggingface_hub.try_to_load_from_cache(NAME, file) for file in _FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    if not _hub_answers():
        return None
    print(f"Downloading {NAME} (270 MB).", flush=True)
    try:
        return Path(huggingface_hub.snapshot_download(NAME, allow_patterns=_FILES))
    except Exception as error:  # which HTTP library raises depends on the hub client's version
        print(f"The download failed: {error}")
        return None


def generate(folder: Path, texts: Iterable[str]) -> Path:
    """Saves an untrained Llama whose vocabulary is the words of `texts`."""
    import tokenizers
    import transformers

    words = dict.fromkeys(["<unknown>", "<end>", "<answer>", *(word for text in texts for word in text.split())])
    vocabulary = {word: token for token, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter,
        unk_token="<unknown>",
        eos_token="<end>",
        chat_template="{{ messages[-1].content }} <answer>",
    )
    tokenizer.save_pretrained(os.fspath(folder))
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        "llama", vocab_size=len(words), bos_token_id=None, eos_token_id=1, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def _hub_answers() -> bool:
    """Asks from a thread, since neither a name lookup nor the hub client's retries can be given a deadline."""
    answered = threading.Event()

    def ask() -> None:
        try:
            huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(NAME, _FILES[0]))
        except Exception:
            return
        answered.set()

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_PATIENCE_SECONDS)
    return answered.is_set()
