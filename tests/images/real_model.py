"""Compares the real SmolVLM with transformers. Too slow for `make test`: run `python -m tests.images.real_model`."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import baton
from baton.api.python.arguments import as_data_url
from baton.checkpoint.checkpoint import open_checkpoint
from baton.images.process import cut
from baton.models.vision.tiling import PLACEHOLDER, spell
from baton.text.tokenizer import Tokenizer
from tests.images.reference import saved

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PROMPT = "<|im_start|>User:<image>Describe the shapes and their colors.<end_of_utterance>\nAssistant:"


def processor_of(folder):
    images = Idefics3ImageProcessorPil.from_pretrained(folder)
    return Idefics3Processor(images, AutoTokenizer.from_pretrained(folder), image_seq_len=64)


def compare_preprocessing(checkpoint, image):
    vision, expected = checkpoint.vision, processor_of(checkpoint.path)(text=PROMPT, images=[[image]])
    picture = cut(saved(image), vision.tiling)
    tiles = vision.encoder.normalization(np.frombuffer(b"".join(picture.tiles), np.uint8).reshape(-1, 512, 512, 3))
    text = PROMPT.replace(PLACEHOLDER, spell(picture.rows, picture.columns, vision.tile_tokens))
    [tokens] = Tokenizer(checkpoint.path).encode([text], add_special_tokens=True)
    assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0])
    assert tokens == list(expected["input_ids"][0])
    print(f"{len(tiles)} tiles and {len(tokens)} tokens are equal", flush=True)


def compare_answers(folder, image):
    with baton.Engine(folder, backend="cpu", max_total_tokens=1024) as engine:
        params = {"temperature": 0, "max_new_tokens": 24}
        reply = engine.generate(PROMPT, params, image_data=as_data_url(image), return_logprob=True)
    found, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    inputs = processor_of(folder)(text=PROMPT, images=[[image]], return_tensors="pt")
    sequence = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], dim=1)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(sequence, pixel_values=inputs["pixel_values"]).logits[0, -len(tokens) :].log_softmax(1)
    assert expected.argmax(1).tolist() == list(tokens)
    worst = np.abs(expected.max(1).values.numpy() - found).max()
    print(f"{reply['text']!r}: {len(tokens)} tokens are equal, and their log probabilities within {worst:.4f}")


def main():
    image = Image.new("RGB", (640, 480), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((60, 120, 300, 360), "red"), pen.rectangle((380, 140, 580, 340), "blue")
    checkpoint = open_checkpoint(MODEL)
    compare_preprocessing(checkpoint, image)
    with tempfile.TemporaryDirectory() as folder:  # the same model, with one tile for an image
        for path in checkpoint.path.iterdir():
            if path.name == "preprocessor_config.json":
                Path(folder, path.name).write_text(
                    json.dumps(json.loads(path.read_text()) | {"do_image_splitting": False})
                )
            else:
                Path(folder, path.name).symlink_to(path)
        compare_answers(folder, image)


if __name__ == "__main__":
    main()
