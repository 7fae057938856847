"""A tiny random Idefics3, drawn images, and what transformers makes of them."""

import io
import json

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor, PreTrainedTokenizerFast
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from baton.checkpoint.hub import find_folder
from tests.checkpoints import FAMILIES, REAL_MODEL, randomize

TILE_TOKENS = 16
SETTINGS = {
    "size": {"longest_edge": 64},
    "max_image_size": {"longest_edge": 32},
    "image_mean": [0.4, 0.5, 0.6],
    "image_std": [0.3, 0.4, 0.5],
}
# Like the family's own, it reads only lists of parts.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_idefics3(folder, seed=0, model_type="idefics3"):
    tokenizer = Tokenizer.from_file(str(find_folder(REAL_MODEL) / "tokenizer.json"))
    tokenizer.add_special_tokens(["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"])
    tokenizer.add_special_tokens([f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)])
    vision = {"hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        model_type,
        text_config={**FAMILIES["llama"], "model_type": "llama", "vocab_size": tokenizer.get_vocab_size()},
        vision_config={**vision, "image_size": 32, "patch_size": 4},
        image_token_id=tokenizer.token_to_id("<image>"),
    )
    model = AutoModelForImageTextToText.from_config(config)
    randomize(model, seed)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((find_folder(REAL_MODEL) / "tokenizer_config.json").read_text())
    del settings["added_tokens_decoder"]  # it lacks the new tokens, and would overrule tokenizer.json
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    return folder


def draw(width, height, seed=0, mode="RGB"):
    noise = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    return Image.fromarray(noise).convert(mode)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Reference:
    def __init__(self, folder):
        self._model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
        self.processor = Idefics3Processor(Idefics3ImageProcessorPil(**SETTINGS), tokenizer, TILE_TOKENS, TEMPLATE)

    def __call__(self, text, images):
        """The prompt's tokens, and all log probabilities after each."""
        inputs = self.processor(text=text, images=[images], return_tensors="pt")
        with torch.no_grad():
            return inputs["input_ids"][0].tolist(), self._model(**inputs).logits[0].log_softmax(1).numpy()
