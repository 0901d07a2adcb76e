"""A vision-language model. SGLang's own flush leaves the image encoder's outputs in a cache."""

import base64
import io

import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import omnictl
from tests import models
from tests.conformance import http
from tests.engines.sglang.subject import FORK, completion, sampling, server

SPECIAL = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
FIRST_SPECIAL = models.VOCABULARY - len(SPECIAL)
PROMPT = "t5 <|vision_start|><|image_pad|><|vision_end|> t9 t17"
IMAGE = PIL.Image.radial_gradient("L").convert("RGB").resize((56, 56))


def checkpoint(weights):
    """Only the vision tower differs between the two."""

    def build(folder):
        text = {key: getattr(models.config("llama"), key) for key in ("vocab_size", "hidden_size", "intermediate_size")}
        text |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
        text |= {"bos_token_id": 1, "eos_token_id": 2}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 6, 6]}
        vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 128}
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        config = transformers.Qwen2_5_VLConfig(
            text_config=text,
            vision_config={**vision, "fullatt_block_indexes": [0]},
            **{name: FIRST_SPECIAL + index for index, name in enumerate(names)},
        )
        torch.manual_seed(0)
        model = transformers.Qwen2_5_VLForConditionalGeneration(config)
        torch.manual_seed("ab".index(weights))
        for parameter in model.model.visual.parameters():
            parameter.data.normal_(std=0.2)
        model.save_pretrained(folder)
        words = Tokenizer(WordLevel({f"t{index}": index for index in range(FIRST_SPECIAL)}, unk_token="t0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        words.add_special_tokens(SPECIAL)
        transformers.Qwen2_5_VLProcessor(
            image_processor=transformers.Qwen2VLImageProcessor(),
            tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0"),
            video_processor=transformers.Qwen2VLVideoProcessor(),
            chat_template="{{ messages }}",
        ).save_pretrained(folder)

    return models.cached(f"qwen-vl-{weights}", build, __file__)


@torch.no_grad()
def scores(weights):
    inputs = transformers.AutoProcessor.from_pretrained(checkpoint(weights))(
        text=PROMPT, images=IMAGE, return_tensors="pt"
    )
    model = transformers.Qwen2_5_VLForConditionalGeneration.from_pretrained(checkpoint(weights), dtype=torch.float32)
    return model(**inputs).logits[0, -1].log_softmax(-1)


class TestImages:
    @staticmethod
    def launch(folder):
        options = {"enable_lora": False, "max_lora_rank": None, "lora_target_modules": None}
        options |= {"mm_attention_backend": "sdpa", "skip_server_warmup": True}
        return server(folder, env=FORK, model_path=checkpoint("a"), **options)

    def test_a_repeated_image_meets_the_new_encoder(self, subject):
        IMAGE.save(file := io.BytesIO(), "PNG")
        image = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        body = {"text": PROMPT, "image_data": image, "sampling_params": sampling(1), "return_logprob": True}
        with omnictl.connect(subject.address) as fleet:
            for weights, other in ("ab", "ba", "ab"):
                fleet.update_weights(checkpoint(weights))
                answer = completion(http(f"{subject.url}/generate", body))
                assert abs(answer.logprobs[0] - scores(weights)[answer.tokens[0]]) < 0.01
                assert abs(answer.logprobs[0] - scores(other)[answer.tokens[0]]) > 0.05
