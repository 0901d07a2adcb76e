"""A seeded tiny Qwen3-Omni, and a prompt with an image and a sound for it."""

import base64
import functools

import torch
from safetensors.torch import load_file, save_file

from tests import models

#: They take the last ids of the vocabulary.
SPECIAL = ("image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos")
IDS = {name: models.VOCABULARY - len(SPECIAL) + at for at, name in enumerate(SPECIAL)}
MEL_BINS, FRAMES = 16, 24

_WORDS = [token for token in models.PROMPT if token not in IDS.values()]
PROMPT = [
    *_WORDS[:20],
    *(IDS["vision_bos"], *[IDS["image"]] * 4, IDS["vision_eos"]),
    *(IDS["audio_bos"], *[IDS["audio"]] * 3, IDS["audio_eos"]),
    *_WORDS[20:60],
]
_generator = torch.Generator().manual_seed(0)
MEDIA = {
    "pixel_values": torch.randn(16, 3 * 2 * 4 * 4, generator=_generator),
    "image_grid_thw": torch.tensor([[1, 4, 4]]),
    "input_features": torch.randn(1, MEL_BINS, FRAMES, generator=_generator),
    "feature_attention_mask": torch.ones(1, FRAMES, dtype=torch.int64),
}
#: As `/generate` takes them.
SERIALISED_MEDIA = {
    "tensors": {
        name: {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "data": base64.b64encode(tensor.numpy().tobytes()).decode(),
        }
        for name, tensor in MEDIA.items()
    }
}


def thinker_config():
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim")
    more = ("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "num_experts_per_tok")
    moe = models.config("moe")
    text = {name: getattr(moe, name) for name in (*sizes, *more, "num_experts", "initializer_range")}
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 32}
    vision = {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
    return {
        "text_config": {**text, "rope_parameters": rope, "norm_topk_prob": True, "num_hidden_layers": 3},
        "audio_config": {**audio, "num_mel_bins": MEL_BINS, "downsample_hidden_size": 8, "output_dim": moe.hidden_size},
        "vision_config": {
            **vision,
            "out_hidden_size": moe.hidden_size,
            "num_position_embeddings": 16,
            "tokens_per_second": 2,
            "deepstack_visual_indexes": [0, 1, 2],  # SGLang expects three.
        },
        "initializer_range": 0.1,
        **{f"{name}_token_id": IDS[name] for name in ("image", "audio", "video")},
        "vision_start_token_id": IDS["vision_bos"],
        "audio_start_token_id": IDS["audio_bos"],
    }


def thinker_checkpoint(weights):
    """The thinker alone, with its towers, as a trainer saves it."""

    def build(folder):
        from transformers import Qwen3OmniMoeThinkerConfig, Qwen3OmniMoeThinkerForConditionalGeneration

        torch.manual_seed("ab".index(weights))
        model = Qwen3OmniMoeThinkerForConditionalGeneration(Qwen3OmniMoeThinkerConfig(**thinker_config()))
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight"):
                parameter.data.uniform_(0.7, 1.3)
            else:
                parameter.data.normal_(std=0.3 if name.endswith("mlp.gate.weight") else 0.1)
        model.lm_head.weight.data[min(IDS.values()) :] = 0  # So that no answer holds a placeholder.
        model.save_pretrained(folder)

    return models.cached(f"thinker-{weights}", build, __file__)


def checkpoint(weights):
    """The whole model. Its talker, which a text pipeline does not load, is a single tensor."""

    def build(folder):
        from transformers import Qwen3OmniMoeConfig

        architectures = ["Qwen3OmniMoeForConditionalGeneration"]
        Qwen3OmniMoeConfig(architectures=architectures, thinker_config=thinker_config()).save_pretrained(folder)
        thinker = load_file(thinker_checkpoint(weights) / "model.safetensors")
        tensors = {f"thinker.{name}": tensor for name, tensor in thinker.items()}
        save_file({**tensors, "talker.codec_head.weight": torch.ones(4, 4)}, folder / "model.safetensors")
        save_processor(folder)

    return models.cached(f"omni-{weights}", build, __file__)


def save_processor(folder):
    import transformers
    from tokenizers import Tokenizer, normalizers, pre_tokenizers
    from tokenizers.models import WordLevel

    words = Tokenizer(WordLevel({f"t{i}": i for i in range(min(IDS.values()))}, unk_token="t0"))
    words.normalizer, words.pre_tokenizer = normalizers.NFC(), pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens([f"<{name}>" for name in SPECIAL])
    template = (
        "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}"
        "<vision_bos><image><vision_eos>{% else %}<audio_bos><audio><audio_eos>{% endif %}{% endfor %}{% endif %} "
        "{% endfor %}t1"
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, extra_special_tokens={f"{name}_token": f"<{name}>" for name in SPECIAL}
    )
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 256}}
    transformers.Qwen3OmniMoeProcessor(
        transformers.Qwen2VLImageProcessor(**patches),
        transformers.Qwen2VLVideoProcessor(**patches),
        transformers.WhisperFeatureExtractor(feature_size=MEL_BINS),
        tokenizer,
        chat_template=template,
    ).save_pretrained(folder)


def thinker(weights):
    from transformers import Qwen3OmniMoeThinkerForConditionalGeneration

    return Qwen3OmniMoeThinkerForConditionalGeneration.from_pretrained(thinker_checkpoint(weights)).eval()


def peft_model(weights, adapter):
    config = models.lora_config("moe", adapter)
    config.exclude_modules, config.task_type = r"audio_tower\..*", None
    return models.with_adapter(thinker(weights), config, seed="xy".index(adapter))


@functools.cache
def reference(weights, adapter=None):
    return with_media(peft_model(weights, adapter) if adapter else thinker(weights))


def with_media(model):
    """Scores tokens that begin with `PROMPT`, as `models.logprob_error` calls it."""
    return lambda tokens: model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **MEDIA)


class ThinkerSubject:
    """A mixin that gives a language engine's subject this thinker's weights and adapters."""

    component = "thinker"

    def checkpoint(self, weights):
        return thinker_checkpoint(weights)

    def module(self, weights):
        return thinker(weights)

    def peft_model(self, weights, adapter):
        return peft_model(weights, adapter)
