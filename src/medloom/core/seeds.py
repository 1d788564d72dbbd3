"""Seeding: every random draw is derived from the run's seed and the purpose of the draw."""

import hashlib

import numpy as np


def stable_hash(text: str) -> int:
    """Returns a 64-bit hash that, unlike `hash`, is the same in every process and release."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Returns the random stream for a purpose and indices, such as ("sample", step, position)."""
    return np.random.default_rng(
        np.random.SeedSequence(seed, spawn_key=(stable_hash(purpose), *indices))
    )


def torch_seed(seed: int, purpose: str, *indices: int) -> int:
    # torch's CPU generator keeps only 32 bits.
    return int(generator(seed, purpose, *indices).integers(2**32))
