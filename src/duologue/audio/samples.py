"""Checking callers' samples, and cutting chunks of any length into whole frames."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from duologue.audio import FRAME_SAMPLES
from duologue.errors import DuologueError

_PEAK = 8.0  # far above full scale, and far below what overflows a float16 cache


def finite(audio: np.ndarray) -> np.ndarray:
    """NaN and infinity become silence, and absurd values are clipped: neither may enter a state."""
    if audio.size and not np.abs(audio).max() <= _PEAK:
        return np.nan_to_num(audio, posinf=0, neginf=0).clip(-_PEAK, _PEAK)
    return audio


def as_samples(audio: ArrayLike, name: str = "audio") -> np.ndarray:
    array = np.asarray(audio)
    if array.ndim != 1:
        raise DuologueError(
            f"{name} has shape {list(array.shape)}; it must be mono, [samples]. Mix it down first."
        )
    if array.dtype.kind != "f":
        raise DuologueError(
            f"{name} is {array.dtype}; it must be floats from -1 to 1. Divide int16 by 32768."
        )
    return finite(array).astype(np.float32, copy=False)


def to_int16(audio: np.ndarray) -> np.ndarray:
    return np.round(audio * 32768).clip(-32768, 32767).astype(np.int16)


def from_int16(samples: np.ndarray) -> np.ndarray:
    return samples.astype(np.float32) / 32768


def whole_frames(audio: np.ndarray) -> np.ndarray:
    return np.pad(audio, (0, -len(audio) % FRAME_SAMPLES))


def level_db(audio: np.ndarray) -> np.ndarray:
    """RMS over the last axis, relative to full scale."""
    return 10 * np.log10(np.mean(np.square(audio), -1) + 1e-12)


def regrouped(blocks: Iterable[np.ndarray], samples: int) -> Iterator[np.ndarray]:
    """The same audio in blocks of exactly this length, and then what is left."""
    held, count = [np.zeros(0, np.float32)], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        if count >= samples:
            *whole, rest = np.split(np.concatenate(held), range(samples, count + 1, samples))
            yield from whole
            held, count = [rest], len(rest)
    yield np.concatenate(held)


class Framer:
    """Holds back what does not fill a frame until the next chunk comes."""

    def __init__(self) -> None:
        self.held = np.zeros(0, np.float32)

    def push(self, chunk: ArrayLike, name: str = "audio") -> np.ndarray:
        """-> [frames, 1920], which the caller owns"""
        audio = np.concatenate([self.held, as_samples(chunk, name)])
        whole = len(audio) - len(audio) % FRAME_SAMPLES
        self.held = audio[whole:].copy()
        return audio[:whole].reshape(-1, FRAME_SAMPLES)

    def flush(self) -> np.ndarray:
        """What is held, filled up with silence."""
        return self.push(np.zeros(-len(self.held) % FRAME_SAMPLES, np.float32))
