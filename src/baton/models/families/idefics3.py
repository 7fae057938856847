"""Idefics3 and SmolVLM: vision-language models made of a SigLIP encoder, a projector and a Llama."""

from dataclasses import replace

from baton.models.blocks.scope import WeightScope
from baton.models.config import HFConfig
from baton.models.decoder import Decoder, text_config
from baton.models.families.llama import llama
from baton.models.tensor_names import TensorNames
from baton.models.vision.siglip import SiglipVision, VisionProjector, siglip
from baton.models.vision.tiling import read_normalization, read_processor, read_tiling


def idefics3(config: HFConfig) -> Decoder:
    text = text_config(config, is_tied_by_default=False)
    text.unrecorded.choice("model_type", "llama")
    decoder = llama(text)
    return replace(
        decoder,
        vision=_vision(config, decoder),
        names=TensorNames({"model.text_model.": "model.", "text_model.": "model."}),
    )


def _vision(config: HFConfig, decoder: Decoder) -> SiglipVision:
    processor = read_processor(config.source.parent)
    # Tiling shows in the tiles' own hash, so only the normalization goes into `used` for workers to compare.
    normalization = read_normalization(replace(processor, used=config.used, label="image."))
    encoder = siglip(WeightScope(config.section("vision_config", "vision.")) / "model.vision_model", normalization)
    merged = config.count("scale_factor", 2)
    if encoder.side_patches % merged:
        raise config.invalid("scale_factor", f"a divisor of the {encoder.side_patches} patches along a tile's side")
    inputs = encoder.patch_embedding.outputs * merged**2
    projection = WeightScope(config).projection("model.connector.modality_projection.proj", decoder.hidden_size, inputs)
    return SiglipVision(
        (encoder, VisionProjector(encoder.side_patches // merged, merged, projection)),
        read_tiling(processor, encoder.tile_pixels),
        config.count("image_token_id", 128_257, least=0),
    )
