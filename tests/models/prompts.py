"""Prompts of several kinds, on which trained models are compared with transformers."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PROMPTS = {
    "question": "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "story": (
        "The ferry left an hour late, and by the time it cleared the harbour wall the fog had come down so "
        "thickly that Marta could no longer see the bow. She found a seat near the engine room, where it was "
        "warm, and opened the letter that her brother had sent in March. It began, as his letters always did,"
    ),
    "code": "def merge_sorted(left: list[int], right: list[int]) -> list[int]:\n",
    "licence": " ".join((ROOT / "LICENSE").read_text().split()),
}
