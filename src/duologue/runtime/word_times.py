"""When each recognised word was said, from Whisper's cross-attention."""

import numpy as np

from duologue.audio.activity import TICK_SECONDS, runs, speech_ticks

_PAUSE_TICKS = 15


def token_starts(attention: np.ndarray) -> np.ndarray:
    """Weights [heads, tokens, positions] -> each token's first position, in order."""
    standardized = (attention - attention.mean(1, keepdims=True)) / (
        attention.std(1, keepdims=True) + 1e-9
    )
    earned = np.pad(standardized.mean(0).cumsum(1), ((0, 0), (1, 0)))  # [tokens, positions + 1]
    # best[t] is the best score of the tokens so far, if they share out the first t positions.
    best, gains = earned[0], []
    for row in earned[1:]:
        gains.append(best - row)
        best = row + np.maximum.accumulate(gains[-1])
    starts = [attention.shape[2]]
    for gain in reversed(gains):
        starts.append(int(gain[: starts[-1] + 1].argmax()))
    return np.array([0, *starts[:0:-1]])


def without_silence(spans: np.ndarray, audio: np.ndarray) -> np.ndarray:
    """Attention gives pauses to a neighbouring word. Shrink spans [words, 2], in seconds."""
    active = speech_ticks(audio)
    for start, end in runs(~active):
        if start > 0 and end < len(active) and end - start < _PAUSE_TICKS:
            active[start:end] = True
    trimmed = spans.copy()
    for span, (first, end) in zip(trimmed, np.round(spans / TICK_SECONDS).astype(int), strict=True):
        if len(sounds := runs(active[first:end])):
            span[:] = (first + sounds[np.diff(sounds).argmax()]) * TICK_SECONDS
    return trimmed
