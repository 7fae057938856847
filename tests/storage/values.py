"""Numbered values, whose bytes follow from their numbers."""

import hashlib
import random

from baton.storage.protocol import StoreError

SIZE_BYTES = 100_000
_HEADER_BYTES = 80


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


def keys(numbers):
    return [key(number) for number in numbers]


def content(number, size_bytes=SIZE_BYTES):
    return random.Random(number).randbytes(size_bytes)


def in_pieces(data):
    return [memoryview(data)[:_HEADER_BYTES], memoryview(data)[_HEADER_BYTES:]]


def write(store, numbers, size_bytes=SIZE_BYTES):
    store.write(keys(numbers), [in_pieces(content(number, size_bytes)) for number in numbers])


def read(store, numbers, size_bytes=SIZE_BYTES):
    """Gives the numbers that hit, having checked their bytes."""
    targets = [bytearray(size_bytes) for _ in numbers]
    hits = store.read(keys(numbers), [in_pieces(target) for target in targets])
    found = [(number, target) for number, target, hit in zip(numbers, targets, hits, strict=True) if hit]
    assert [number for number, target in found if target != content(number, size_bytes)] == []
    return [number for number, _ in found]


def held(store, numbers):
    return [number for number, is_held in zip(numbers, store.has(keys(numbers)), strict=True) if is_held]


def works(store, number=0):
    try:
        write(store, [number])
        return read(store, [number]) == [number]
    except StoreError:
        return False
