"""Puts a call's images into its prompts: each placeholder becomes the tokens that stand for the image's tiles."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from baton import limits
from baton.api.call import CallContext, PromptTooLong
from baton.api.media import read_source
from baton.core.request import ImageDigest
from baton.core.step import Tile
from baton.errors import RequestError
from baton.images.preprocessor import TiledImage, check_pillow
from baton.models.vision.base import Vision


class MultimodalPrompt(NamedTuple):
    tokens: list[int]
    tiles: tuple[Tile, ...] = ()
    images: tuple[ImageDigest, ...] = ()


def vision_for(call: CallContext, field: str) -> Vision:
    if (vision := call.model.checkpoint.vision) is None:
        message = f"{field} has an image, but this model reads only text; serve SmolVLM, Qwen3-VL or Qwen3.5"
        raise RequestError(message, field=field)
    return vision


async def insert_images(
    call: CallContext, prompts: Sequence[list[int]], sources: Sequence[Sequence[str]], field: str
) -> list[MultimodalPrompt]:
    """`sources` has each prompt's images, in the order of its placeholders."""
    if call.model.checkpoint.vision is None and not any(sources):
        return [MultimodalPrompt(tokens) for tokens in prompts]
    vision = vision_for(call, field)
    for tokens, own in zip(prompts, sources, strict=True):
        if (count := tokens.count(vision.image_token)) != len(own):
            message = f"{field} has {len(own)} images for a prompt with {count} of {vision.placeholder}"
            raise RequestError(f"{message}; give one for each", field=field)
    if call.enforces_limits and len({source for own in sources for source in own}) > limits.MAX_IMAGES:
        raise RequestError(f"{field} is over the limit of {limits.MAX_IMAGES} images", field=field)
    loader = _ImageLoader(call, vision, field)
    return [
        await loader.expand_placeholders(tokens, own) if own else MultimodalPrompt(tokens)
        for tokens, own in zip(prompts, sources, strict=True)
    ]


class _ImageLoader:
    """Reads each of a call's images once, however many prompts use it."""

    def __init__(self, call: CallContext, vision: Vision, field: str) -> None:
        check_pillow(field)
        self._call = call
        self._vision = vision
        self._field = field
        self._loaded: dict[str, tuple[TiledImage, list[int]]] = {}

    async def expand_placeholders(self, given: list[int], sources: Sequence[str]) -> MultimodalPrompt:
        image_token = self._vision.image_token
        context_length = self._call.model.sizes.context_length
        tokens: list[int] = []
        tiles: list[Tile] = []
        images: list[ImageDigest] = []
        taken = 0
        for source in sources:
            if source not in self._loaded:
                self._loaded[source] = await self._load(source)
            image, image_tokens = self._loaded[source]
            place = given.index(image_token, taken)
            tokens += given[taken:place]
            images.append(ImageDigest(len(tokens) + image_tokens.index(image_token), image.digest))
            offset = 0
            for pixels in image.tiles:
                offset = image_tokens.index(image_token, offset)
                tiles.append(self._vision.tile(len(tokens) + offset, image.rows, image.columns, pixels))
                offset += tiles[-1].token_count
            tokens += image_tokens
            taken = place + 1
            if len(tokens) > context_length:
                message = f"{self._field} has images of too many tokens for the context length of {context_length}"
                raise PromptTooLong(message, self._field)
        return MultimodalPrompt(tokens + given[taken:], tuple(tiles), tuple(images))

    async def _load(self, source: str) -> tuple[TiledImage, list[int]]:
        call, vision, field = self._call, self._vision, self._field
        hosts = call.model.config.allowed_media_domains
        read = partial(read_source, source, field, hosts, allows_paths=not call.enforces_limits)
        image = await call.model.image_preprocessor.preprocess(read, vision.tiling, field)
        if call.enforces_limits:
            call.resources.enter_context(call.model.image_preprocessor.holding(image))
        text = vision.spell(image.rows, image.columns)
        [image_tokens] = await asyncio.to_thread(call.model.tokenizer.encode, [text], add_special_tokens=False)
        return image, image_tokens
