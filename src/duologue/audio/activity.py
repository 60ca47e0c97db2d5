"""Where the speech is in a fairly clean recording, judged by level."""

import numpy as np

from duologue.audio import SAMPLE_RATE_HZ

TICK_SAMPLES = 240
TICK_SECONDS = TICK_SAMPLES / SAMPLE_RATE_HZ
_BAND = slice(2, 51)  # bins from 200 Hz to 5 kHz, which leaves out hum
_BRIDGED_TICKS, _SHORTEST_TICKS = 12, 9


def runs(active: np.ndarray) -> np.ndarray:
    """[runs, 2]: the first and past-last index of each stretch of True."""
    return np.flatnonzero(np.diff(active, prepend=False, append=False)).reshape(-1, 2)


def speech_ticks(audio: np.ndarray) -> np.ndarray:
    """One bool for each 10 ms. All False if nothing stands 20 dB above the recording's floor."""
    ticks = audio[: len(audio) // TICK_SAMPLES * TICK_SAMPLES].reshape(-1, TICK_SAMPLES)
    active = np.zeros(len(ticks), bool)
    if not len(ticks):
        return active
    power = np.abs(np.fft.rfft(ticks * np.hanning(TICK_SAMPLES))[:, _BAND]) ** 2
    level_db = 10 * np.log10(power.sum(1) + 1e-9)
    floor_db, peak_db = np.percentile(level_db, [5, 98])
    if peak_db - floor_db < 20:
        return active
    active = level_db > max(peak_db - 32, floor_db + 10)
    for start, end in runs(~active):
        if start > 0 and end < len(active) and end - start <= _BRIDGED_TICKS:
            active[start:end] = True
    for start, end in runs(active):  # clicks and breaths
        if end - start < _SHORTEST_TICKS or level_db[start:end].max() < peak_db - 18:
            active[start:end] = False
    return active
