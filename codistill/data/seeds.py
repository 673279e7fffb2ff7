"""Independent random streams from the one seed that a user gives."""

from hashlib import blake2b

import numpy as np

GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = [
    tuple(map(np.uint64, each)) for each in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
]
_LAST_SHIFT = np.uint64(31)


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on every part, and on nothing else."""
    digest = blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def split_mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash of each element."""
    x = x + GOLDEN
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    return x ^ (x >> _LAST_SHIFT)
