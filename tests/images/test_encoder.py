"""Preprocessing and the encoder, without a server."""

import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from baton.backends.runner import ProfileOptions
from baton.checkpoint.checkpoint import open_checkpoint
from baton.core.step import Segment, StepPlan, Tile
from baton.errors import SetupError
from baton.images.process import cut
from baton.models.config import HFConfig
from baton.models.vision.siglip import VisionProjector
from baton.models.vision.tiling import read_normalization, read_tiling
from baton.ops.trace import weights_of
from tests.backends.driving import open_runner, read_logprobs, requested_logprobs, run
from tests.images.reference import SETTINGS, TILE_TOKENS, Reference, draw, saved, write_idefics3
from tests.models.reference import BACKENDS, assert_near

TEXT, IMAGES = "Compare <image> with<image>, please.", [draw(50, 41), draw(9, 30, seed=1)]
SCORED = range(0, 49000, 250)


@pytest.mark.parametrize(
    "changes",
    [{}, {"do_image_splitting": False}, {"do_resize": False}, {"size": {"longest_edge": 99}, "resample": 3}],
    ids=str,
)
def test_tiles_are_exactly_those_of_transformers(changes, tmp_path):
    settings = HFConfig(SETTINGS | changes, tmp_path)
    tiling, normalize = read_tiling(settings, 32), read_normalization(settings)
    processor = Idefics3ImageProcessorPil(**settings.values)
    sizes = [(1, 1), (32, 32), (33, 20), (64, 33), (97, 49), (70, 211), (300, 2), (5, 90)]
    for size, mode in zip(sizes, ["RGB", "RGBA", "L", "P", "LA", "RGB", "1", "RGB"], strict=True):
        content = saved(draw(*size, mode=mode))
        expected = processor([Image.open(io.BytesIO(content))], return_row_col_info=True)
        picture = cut(content, tiling)
        tiles = normalize(np.frombuffer(b"".join(picture.tiles), np.uint8).reshape(-1, 32, 32, 3))
        assert np.array_equal(tiles.transpose(0, 3, 1, 2), expected["pixel_values"][0]), size
        assert (picture.rows, picture.columns) == (expected["rows"][0][0] or 1, expected["cols"][0][0] or 1)


def test_a_photo_is_turned_upright(tmp_path):
    tiling, exif = read_tiling(HFConfig(SETTINGS, tmp_path), 32), Image.Exif()
    exif[0x0112] = 6
    upright = saved(IMAGES[0].transpose(Image.Transpose.ROTATE_270))
    assert cut(saved(IMAGES[0], exif=exif), tiling) == cut(upright, tiling)


def logprobs(runner, checkpoint, tokens, chunk_tokens):
    vision = checkpoint.vision
    pixels = [tile for image in IMAGES for tile in cut(saved(image), vision.tiling).tiles]
    starts = [place for place, token in enumerate(tokens) if token == vision.image_token][::TILE_TOKENS]
    tiles = [Tile(start, TILE_TOKENS, each) for start, each in zip(starts, pixels, strict=True)]
    plans = []
    for start in range(0, len(tokens), chunk_tokens):
        chunk = tokens[start : start + chunk_tokens]
        own = tuple(tile for tile in tiles if start - TILE_TOKENS < tile.start < start + len(chunk))
        plans.append(StepPlan((Segment(start, chunk, range(32), tiles=own),), read_logprobs(range(len(chunk)), SCORED)))
    return requested_logprobs(run(runner, *plans))


@pytest.mark.parametrize("backend", BACKENDS)
def test_matches_transformers_and_takes_other_weights(backend, vision_model, reference, tmp_path):
    tokens, expected = reference(TEXT, IMAGES)
    checkpoint = open_checkpoint(str(vision_model))
    other = open_checkpoint(str(write_idefics3(tmp_path, seed=1, model_type="smolvlm")))
    with open_runner(backend, checkpoint, kv_dtype="float32") as runner:
        assert_near(logprobs(runner, checkpoint, tokens, 50), expected[:, SCORED])
        runner.release_weights(), runner.release_pool()
        runner.load_weights(loaded := other.reader()), runner.restore_pool()
        runner.start_profile(ProfileOptions())
        assert_near(logprobs(runner, other, tokens, 50), Reference(tmp_path)(TEXT, IMAGES)[1][:, SCORED])
        assert runner.stop_profile().events
        reader = other.reader()
        for weight in weights_of(other.model):
            reader.read(weight)
        assert loaded.digest() == reader.digest() and any("vision" in name for name in reader.digests)


def test_chunks_and_threads_change_no_bit_and_a_tile_is_encoded_once(vision_model, reference, monkeypatch):
    tokens, checkpoint = reference(TEXT, IMAGES)[0], open_checkpoint(str(vision_model))
    with open_runner("cpu", checkpoint, threads=1) as runner:
        whole = logprobs(runner, checkpoint, tokens, 512)
    encoded, arrange = [], VisionProjector.arrange
    monkeypatch.setattr(VisionProjector, "arrange", lambda *given: encoded.append(given) or arrange(*given))
    with open_runner("cpu", checkpoint, threads=3) as runner:
        assert np.array_equal(logprobs(runner, checkpoint, tokens, 7), whole)
    assert len(encoded) * TILE_TOKENS == tokens.count(checkpoint.vision.image_token)


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"max_image_size": {"longest_edge": 64}}, "longest_edge 32"), ({"image_std": [1, 0, 1]}, "image_std")],
)
def test_settings_that_do_not_suit_the_encoder_are_refused(changes, words, vision_model, tmp_path):
    shutil.copy(vision_model / "config.json", tmp_path)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": SETTINGS | changes}))
    with pytest.raises(SetupError, match=words):
        open_checkpoint(str(tmp_path), "dummy")
