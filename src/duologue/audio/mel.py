"""Mel filters on Slaney's scale, as Whisper and the listener use them."""

import numpy as np

_KNEE_HZ, _KNEE_MEL = 1000, 15  # the scale is linear below, and logarithmic above
_LOG_STEP = np.log(6.4) / 27


def mel_filters(bands: int, fft_size: int, rate_hz: int, top_hz: float) -> np.ndarray:
    """[bands, fft_size / 2 + 1] triangles of equal area."""
    mels = np.linspace(0, _KNEE_MEL + np.log(top_hz / _KNEE_HZ) / _LOG_STEP, bands + 2)
    edges_hz = _KNEE_HZ * np.where(
        mels < _KNEE_MEL, mels / _KNEE_MEL, np.exp((mels - _KNEE_MEL) * _LOG_STEP)
    )
    bins_hz = np.fft.rfftfreq(fft_size, 1 / rate_hz)
    corners = np.lib.stride_tricks.sliding_window_view(edges_hz, 3)
    triangles = [np.interp(bins_hz, c, [0, 2 / (c[2] - c[0]), 0]) for c in corners]
    return np.array(triangles, np.float32)
