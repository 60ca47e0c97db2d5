"""Synthetic noises and the ways in which a room and a microphone change a sound."""

import functools

import numpy as np
import soxr
from scipy import signal

from duologue.audio import SAMPLE_RATE_HZ

Rng = np.random.Generator
_TABLE_SAMPLES = 2**21


def at_level(audio: np.ndarray, level_db: float, reference: np.ndarray | None = None) -> np.ndarray:
    """Scale `audio` so that `reference`, by default itself, has this RMS level."""
    measured = audio if reference is None else reference
    rms = np.sqrt(np.einsum("i,i", measured, measured) / max(1, len(measured)))
    return audio * np.float32(10 ** (level_db / 20) / (rms + 1e-9))


def sped_up(audio: np.ndarray, factor: float) -> np.ndarray:
    """Pitch changes with speed."""
    return soxr.resample(audio, SAMPLE_RATE_HZ * factor, SAMPLE_RATE_HZ, "QQ")


@functools.cache
def _noise_table(tilt: float) -> np.ndarray:
    spectrum = np.fft.rfft(np.random.default_rng(0).standard_normal(_TABLE_SAMPLES))
    hertz = np.fft.rfftfreq(_TABLE_SAMPLES, 1 / SAMPLE_RATE_HZ)
    return at_level(np.fft.irfft(spectrum / (hertz + 40) ** tilt).astype(np.float32), 0)


def steady_noise(rng: Rng, samples: int) -> np.ndarray:
    """From white to brown, at 0 dB."""
    start = rng.integers(_TABLE_SAMPLES - samples)
    return _noise_table(float(rng.choice([0, 0.25, 0.5, 0.75, 1])))[start : start + samples]


def _strike(rng: Rng, seconds: np.ndarray) -> np.ndarray:
    """A knock or a clink."""
    hertz = np.exp(rng.uniform(np.log(80), np.log(7000), (4, 1))).astype(np.float32)
    ring = np.sin(2 * np.pi * hertz * seconds).sum(0) * np.exp(-seconds / rng.uniform(0.01, 0.2))
    return ring + steady_noise(rng, len(seconds)) * np.exp(-seconds / rng.uniform(0.003, 0.08))


def _glide(rng: Rng, seconds: np.ndarray) -> np.ndarray:
    """A beep, a squeak, a siren or a whine: pitched, but not speech."""
    knots = np.exp(rng.uniform(np.log(250), np.log(1500)) + rng.normal(0, rng.choice([0, 0.25]), 3))
    hertz = np.interp(seconds, np.linspace(0, seconds[-1], 3), knots)
    phase = (2 * np.pi * np.cumsum(hertz) / SAMPLE_RATE_HZ).astype(np.float32)
    tone = sum(np.sin(n * phase) * rng.uniform(0.1, 1) for n in range(1, rng.integers(2, 8)))
    return tone * np.sin(np.pi * seconds / seconds[-1]).clip(0) ** rng.uniform(0.05, 1)


def _rustle(rng: Rng, seconds: np.ndarray) -> np.ndarray:
    swell = np.interp(seconds, np.linspace(0, seconds[-1], 6), [0, *rng.random(4), 0])
    return coloured(rng, steady_noise(rng, len(seconds))) * swell


def scattered_sounds(rng: Rng, samples: int) -> np.ndarray:
    out = np.zeros(samples, np.float32)
    make = (_strike, _strike, _glide, _rustle)[rng.integers(4)]
    for _ in range(rng.integers(1, 14 if make is _strike else 5)):
        length = min(samples, int(rng.uniform(0.15, 1.2) * SAMPLE_RATE_HZ))
        start = rng.integers(samples - length + 1)
        seconds = np.arange(length, dtype=np.float32) / SAMPLE_RATE_HZ
        out[start : start + length] += make(rng, seconds) * rng.uniform(0.2, 1)
    return out


@functools.cache
def _band(low_hz: int, high_hz: int, order: int) -> np.ndarray:
    sections = signal.butter(order, [low_hz, high_hz], "band", fs=SAMPLE_RATE_HZ, output="sos")
    return sections.astype(np.float32)


def coloured(rng: Rng, audio: np.ndarray) -> np.ndarray:
    """Through some microphone or line, the telephone band among them."""
    low_hz, high_hz = rng.choice([50, 100, 200, 300, 400]), rng.choice([3400, 4000, 5500, 7500])
    # The offset keeps the filter's tail out of the denormal range, where it would crawl.
    dithered = audio + np.float32(1e-9) * _noise_table(0.0)[: len(audio)]
    return signal.sosfilt(_band(low_hz, high_hz, rng.choice([1, 2, 4])), dithered)


def room_response(rng: Rng) -> np.ndarray:
    """The direct sound, then a diffuse tail."""
    rt60_seconds = rng.uniform(0.15, 0.7)
    samples = int(0.7 * rt60_seconds * SAMPLE_RATE_HZ)
    decay = 10 ** (-3 * np.arange(samples, dtype=np.float32) / (rt60_seconds * SAMPLE_RATE_HZ))
    tail = steady_noise(rng, samples) * decay
    response = tail * (10 ** (rng.uniform(-15, 0) / 20) / np.linalg.norm(tail))
    response[0] = 1
    return response.astype(np.float32)


def convolved(audio: np.ndarray, response: np.ndarray) -> np.ndarray:
    return signal.fftconvolve(audio, response)[: len(audio)]
