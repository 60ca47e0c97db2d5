"""Stretches of speech, [spans, (start, end)] in seconds, by Silero VAD as the field finds them."""

import functools
from types import ModuleType
from typing import Any

import numpy as np
import soxr
import torch

from duologue.audio import SAMPLE_RATE_HZ
from duologue.runtime.inference import inference

_RATE_HZ, _WINDOW_SAMPLES = 16_000, 512
_SHORTEST_MS = 100  # Silero's own 250 would drop a short "yes"


def _library() -> ModuleType:
    threads = torch.get_num_threads()
    import silero_vad

    torch.set_num_threads(threads)  # the import sets it to 1
    return silero_vad


@functools.cache
def silero() -> Any:
    return _library().load_silero_vad(onnx=True)


def _narrow(audio: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(soxr.resample(audio, SAMPLE_RATE_HZ, _RATE_HZ))


@inference
def silero_spans(audio: np.ndarray, **settings: float) -> np.ndarray:
    """With the library's own settings, unless others are given."""
    found = _library().get_speech_timestamps(_narrow(audio), silero(), **settings)
    return np.array([(span["start"], span["end"]) for span in found]).reshape(-1, 2) / _RATE_HZ


def speech_spans(audio: np.ndarray, bridge_seconds: float) -> np.ndarray:
    """Unpadded, with short words kept, and joined across silences up to `bridge_seconds`."""
    spans = silero_spans(audio, speech_pad_ms=0, min_speech_duration_ms=_SHORTEST_MS)
    return bridged(spans, bridge_seconds)


@inference
def timeouts_seconds(audio: np.ndarray, silence_seconds: float) -> list[float]:
    """When a live detector would say that speech has been over for this long."""
    detector = _library().VADIterator(silero(), min_silence_duration_ms=1000 * silence_seconds)
    windows = _narrow(audio).unfold(0, _WINDOW_SAMPLES, _WINDOW_SAMPLES)
    return [
        count * _WINDOW_SAMPLES / _RATE_HZ
        for count, window in enumerate(windows, 1)
        if "end" in (detector(window) or {})
    ]


def bridged(spans: np.ndarray, seconds: float) -> np.ndarray:
    apart = spans[1:, 0] - spans[:-1, 1] > seconds + 1e-9
    return np.stack([spans[np.r_[True, apart][: len(spans)], 0],
                     spans[np.r_[apart, True][: len(spans)], 1]], 1)  # fmt: skip


def intersections(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The spans that lie in both."""
    shared = [
        (max(start, first), min(end, last))
        for start, end in one
        for first, last in other[
            other[:, 1].searchsorted(start, "right") : other[:, 0].searchsorted(end)
        ]
    ]
    return np.array(shared).reshape(-1, 2)
