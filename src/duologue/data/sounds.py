"""Synthetic noises and the ways in which a room and a microphone change a sound."""

import functools

import av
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


def _resonances(audio: np.ndarray, hertz: np.ndarray, quality: float) -> np.ndarray:
    peaks = (signal.iirpeak(centre, quality, SAMPLE_RATE_HZ) for centre in hertz)
    return sum(signal.lfilter(*peak, audio) for peak in peaks)  # type: ignore[return-value]


def _cough(rng: Rng, seconds: np.ndarray) -> np.ndarray:
    """Air through a throat: a few sudden bursts, perhaps with some voice, or one slow breath."""
    source = steady_noise(rng, len(seconds))
    if rng.random() < 0.3:
        swell = np.sin(np.pi * seconds / seconds[-1]).clip(0) * 0.5
    else:
        since = seconds % rng.uniform(0.16, 0.6)
        swell = (1 - np.exp(-since / 0.006)) * np.exp(-since / rng.uniform(0.04, 0.14))
        phase = np.cumsum(rng.uniform(150, 450) * (1 - since) * (1 + 0.3 * source)) / SAMPLE_RATE_HZ
        source = source + rng.uniform(0, 2) * signal.sawtooth(2 * np.pi * phase)
    formants = rng.uniform([300, 1100, 2200, 3200], [900, 1900, 3000, 5000])
    return at_level(_resonances(source, formants, rng.uniform(2, 8)), 3) * swell


def _cry(rng: Rng, seconds: np.ndarray) -> np.ndarray:
    """An animal's: one high, arching note through a mouth that opens and closes."""
    arch = np.sin(np.pi * (seconds / seconds[-1]) ** rng.uniform(0.5, 1.3)).clip(0)
    hertz = np.exp(rng.uniform(np.log(280), np.log(800)) + arch * rng.uniform(0, 0.5))
    source = signal.sawtooth(2 * np.pi * hertz.cumsum() / SAMPLE_RATE_HZ)
    closed, opened = (
        _resonances(source, rng.uniform(low, high), 4)
        for low, high in (([300, 2000], [600, 3500]), ([800, 1400], [1300, 2600]))
    )
    return at_level(closed * (1 - arch) + opened * arch, 0) * arch**0.4


def scattered_sounds(rng: Rng, samples: int) -> np.ndarray:
    out = np.zeros(samples, np.float32)
    make = (_strike, _strike, _glide, _rustle, _cough, _cry)[rng.integers(6)]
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


def _band_passed(audio: np.ndarray, low_hz: int, high_hz: int, order: int) -> np.ndarray:
    # The offset keeps the filter's tail out of the denormal range, where it would crawl.
    dithered = audio + np.float32(1e-9) * _noise_table(0.0)[: len(audio)]
    return signal.sosfilt(_band(low_hz, high_hz, order), dithered)


def coloured(rng: Rng, audio: np.ndarray) -> np.ndarray:
    """Through some microphone or line, the telephone band among them."""
    low_hz, high_hz = rng.choice([50, 100, 200, 300, 400]), rng.choice([3400, 4000, 5500, 7500])
    return _band_passed(audio, int(low_hz), int(high_hz), int(rng.choice([1, 2, 4])))


def telephone(audio: np.ndarray) -> np.ndarray:
    """300 to 3,400 Hz, in the 8 bits of G.711's μ-law."""
    narrow = soxr.resample(_band_passed(audio, 300, 3400, 4), SAMPLE_RATE_HZ, 8000, "LQ")
    steps = np.round(np.log1p(255 * np.abs(narrow)) * np.float32(127 / np.log(256)))
    narrow = np.copysign(np.expm1(steps * np.float32(np.log(256) / 127)) / 255, narrow)
    return np.pad(soxr.resample(narrow, 8000, SAMPLE_RATE_HZ, "LQ"), (0, 3))[: len(audio)]


def through_opus(audio: np.ndarray, bits_per_second: int) -> np.ndarray:
    """It comes out 6.5 ms late."""
    encoder, decoder = av.CodecContext.create("libopus", "w"), av.CodecContext.create("opus", "r")
    assert isinstance(encoder, av.AudioCodecContext)
    assert isinstance(decoder, av.AudioCodecContext)
    encoder.sample_rate, encoder.format, encoder.bit_rate = SAMPLE_RATE_HZ, "flt", bits_per_second
    encoder.layout = decoder.layout = "mono"
    encoder.options = {"application": "voip", "compression_level": "0"}
    frame = av.AudioFrame.from_ndarray(audio[None].astype(np.float32), "flt", "mono")
    frame.sample_rate = SAMPLE_RATE_HZ
    packets = [*encoder.encode(frame), *encoder.encode(None)]
    decoded = np.concatenate([f.to_ndarray()[0] for p in packets for f in decoder.decode(p)])
    return decoded[::2][: len(audio)]  # from 48 kHz, with nothing above 12


def overdriven(audio: np.ndarray, drive: float) -> np.ndarray:
    """A small loudspeaker, which clips one way sooner than the other. `audio` is at 0 dB."""
    return np.tanh(audio * np.float32(drive) + np.float32(0.3)) - np.tanh(np.float32(0.3))


def room_response(rng: Rng, rt60_range_seconds: tuple[float, float] = (0.15, 0.7)) -> np.ndarray:
    """The direct sound, then a diffuse tail."""
    rt60_seconds = rng.uniform(*rt60_range_seconds)
    samples = int(0.7 * rt60_seconds * SAMPLE_RATE_HZ)
    decay = 10 ** (-3 * np.arange(samples, dtype=np.float32) / (rt60_seconds * SAMPLE_RATE_HZ))
    tail = steady_noise(rng, samples) * decay
    response = tail * (10 ** (rng.uniform(-15, 0) / 20) / np.linalg.norm(tail))
    response[0] = 1
    return response.astype(np.float32)


def convolved(audio: np.ndarray, response: np.ndarray) -> np.ndarray:
    return signal.fftconvolve(audio, response)[: len(audio)]
