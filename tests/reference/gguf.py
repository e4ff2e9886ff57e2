"""GGUF files with random blocks, and what those blocks stand for, written from ggml's description of each type."""

import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Codes = NDArray[np.integer]
Values = NDArray[np.float32]

ALIGNMENT = 32


def _half(blocks: Bytes, at: int) -> Values:
    """Return each block's f16 at byte `at`, as a column."""
    return blocks[:, at : at + 2].copy().view(np.float16).astype(np.float32)


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Split bytes into fields: of every `run` bytes first all the lowest `bits`, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = (packed.reshape(len(packed), -1, 1, run) >> shifts) & np.uint8(2**bits - 1)
    return fields.reshape(len(packed), -1)


def _grouped(codes: Codes, zero: int, scales: Values, shifts: Values | None = None) -> Values:
    """Return `scale * (code - zero) + shift`, where each column of `scales` is for an equal share of a block."""
    each = codes.shape[1] // scales.shape[1]
    values: Values = scales.repeat(each, 1) * (codes.astype(np.float32) - zero)
    return values if shifts is None else values + shifts.repeat(each, 1)


def _five_bits(rest: Bytes) -> Codes:
    return _fields(rest[:, 4:], 4, 16) | _fields(rest[:, :4], 1, 1) << 4


def _q2_k(b: Bytes) -> Values:
    return _grouped(_fields(b[:, 16:80], 2, 32), 0, _half(b, 80) * (b[:, :16] & 15), -_half(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Bytes) -> Values:
    scales = (_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4).astype(np.float32) - 32
    return _grouped(_fields(b[:, 32:96], 2, 32) | _fields(b[:, :32], 1, 32) << 2, 4, _half(b, 108) * scales)


def _q4_k_or_q5_k(b: Bytes) -> Values:
    scales, minimums, nibbles = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4])
    minimums = np.hstack([minimums & 63, nibbles >> 4 | minimums >> 6 << 4])
    codes = _fields(b[:, -128:], 4, 32)
    if b.shape[1] > 144:
        codes |= _fields(b[:, 16:48], 1, 32) << 4
    return _grouped(codes, 0, _half(b, 0) * scales, -_half(b, 2) * minimums)


def _q6_k(b: Bytes) -> Values:
    codes = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return _grouped(codes, 32, _half(b, 208) * b[:, 192:208].view(np.int8))


@dataclass(frozen=True)
class Kind:
    """A type of tensor: ggml's number for it, and a block's values and bytes."""

    number: int
    values: int
    size: int

    def bytes_for(self, shape: Sequence[int]) -> int:
        """Return the size of a tensor of this type."""
        return math.prod(shape) // self.values * self.size


@dataclass(frozen=True)
class Quantized(Kind):
    """A block type. `factors` has the place of each f16 in a block, and a ratio between them that centres values."""

    factors: tuple[tuple[int, float], ...]
    decode: Callable[[Bytes], Values]

    def random(self, count: int, deviation: float, random: np.random.Generator) -> Bytes:
        """Return blocks whose values have a mean near 0 and about this deviation."""
        return self._with_factors(count, deviation / _natural_deviation(self), random)

    def _with_factors(self, count: int, size: float, random: np.random.Generator) -> Bytes:
        blocks = random.integers(256, size=(count, self.size), dtype=np.uint8)
        sizes = size * random.uniform(0.5, 1.5, (count, 1)) * random.choice([-1, 1], (count, 1))
        for at, ratio in self.factors:
            blocks[:, at : at + 2] = (ratio * sizes).astype(np.float16).view(np.uint8)
        return blocks


@cache
def _natural_deviation(kind: Quantized) -> float:
    return float(kind.decode(kind._with_factors(256, 1, np.random.default_rng(0))).std())  # noqa: SLF001


F32, F16, BF16 = Kind(0, 1, 4), Kind(1, 1, 2), Kind(30, 1, 2)
QUANTIZED = {
    "Q4_0": Quantized(2, 32, 18, ((0, 1),), lambda b: _grouped(_fields(b[:, 2:], 4, 16), 8, _half(b, 0))),
    "Q4_1": Quantized(
        3, 32, 20, ((0, 1), (2, -7.5)), lambda b: _grouped(_fields(b[:, 4:], 4, 16), 0, _half(b, 0), _half(b, 2))
    ),
    "Q5_0": Quantized(6, 32, 22, ((0, 1),), lambda b: _grouped(_five_bits(b[:, 2:]), 16, _half(b, 0))),
    "Q5_1": Quantized(
        7, 32, 24, ((0, 1), (2, -15.5)), lambda b: _grouped(_five_bits(b[:, 4:]), 0, _half(b, 0), _half(b, 2))
    ),
    "Q8_0": Quantized(8, 32, 34, ((0, 1),), lambda b: _half(b, 0) * b[:, 2:].view(np.int8)),
    "Q2_K": Quantized(10, 256, 84, ((80, 1), (82, 1.5)), _q2_k),
    "Q3_K": Quantized(11, 256, 110, ((108, 1),), _q3_k),
    "Q4_K": Quantized(12, 256, 144, ((0, 1), (2, 7.5)), _q4_k_or_q5_k),
    "Q5_K": Quantized(13, 256, 176, ((0, 1), (2, 15.5)), _q4_k_or_q5_k),
    "Q6_K": Quantized(14, 256, 210, ((208, 1),), _q6_k),
}


def header(
    tensors: Mapping[str, tuple[Kind, Sequence[int]]], metadata: Mapping[str, str | Sequence[int]]
) -> tuple[bytes, dict[str, slice]]:
    """Return the start of a file with tensors of these types and shapes, and the place of each in the file."""

    def text(string: str) -> bytes:
        return struct.pack("<Q", len(string.encode())) + string.encode()

    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        if isinstance(value, str):
            parts += [text(key), struct.pack("<I", 8), text(value)]
        else:
            parts += [text(key), struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)]
    offsets, end = {}, 0
    for name, (kind, shape) in tensors.items():
        start = end + -end % ALIGNMENT
        end = start + kind.bytes_for(shape)
        offsets[name] = start, end
        parts += [text(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), kind.number, start)]
    head = b"".join(parts)
    head += bytes(-len(head) % ALIGNMENT)
    return head, {name: slice(len(head) + start, len(head) + end) for name, (start, end) in offsets.items()}
