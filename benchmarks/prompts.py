"""Random prompts, which no cache has seen."""

import random


def prompt(length: int) -> list[int]:
    return random.choices(range(1000, 30000), k=length)
