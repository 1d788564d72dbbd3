"""Every random draw follows from the run's seed and from what the draw is for."""

import hashlib

import numpy as np


def stable_hash(text: str) -> int:
    """64 bits that are the same in every process and release, unlike `hash`."""
    return int.from_bytes(hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:8])


def generator(seed: int, purpose: str, *place: int) -> np.random.Generator:
    """The random stream of one purpose at one place, such as ("sample", step, position)."""
    return np.random.default_rng(
        np.random.SeedSequence(seed, spawn_key=(stable_hash(purpose), *place))
    )


def torch_seed(seed: int, purpose: str, *place: int) -> int:
    # torch's CPU generator keeps only 32 bits.
    return int(generator(seed, purpose, *place).integers(2**32))
