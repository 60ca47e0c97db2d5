"""Whether speech stops when it is spoken over, and only then (LSLM, §6.2)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.activity import TICK_SAMPLES, speech_ticks
from duologue.audio.samples import level_db
from duologue.errors import DuologueError
from duologue.evaluate.report import Report, Row
from duologue.runtime.listener import Listener
from duologue.runtime.voice import Voice

WINDOW_SECONDS = 1.0
_SNR_DB = (0, 15)
_EARLIEST_SECONDS = 0.2


class Trial(NamedTuple):
    condition: str
    mic: np.ndarray
    onset_seconds: float | None  # of the interrupting word


def _trials(
    rng: np.random.Generator, word: np.ndarray, noise: np.ndarray, samples: int
) -> Iterator[Trial]:
    """For speech of this length: the word and no word, each clean and in noise."""
    sounding = np.flatnonzero(speech_ticks(word)) * TICK_SAMPLES
    first, end = (sounding[0], sounding[-1] + TICK_SAMPLES) if len(sounding) else (0, len(word))
    earliest = round(_EARLIEST_SECONDS * SAMPLE_RATE_HZ)
    onset = int(
        rng.integers(earliest, max(earliest + 1, samples - round(WINDOW_SECONDS * SAMPLE_RATE_HZ)))
    )
    spoken = np.pad(word, (onset, samples))[first : first + samples]
    noise = noise.take(rng.integers(len(noise)) + np.arange(samples), mode="wrap")
    noise *= 10 ** ((level_db(word[first:end]) - rng.uniform(*_SNR_DB) - level_db(noise)) / 20)
    for condition, background in (("clean", np.zeros_like(noise)), ("noise", noise)):
        yield Trial(condition, spoken + background, onset / SAMPLE_RATE_HZ)
        yield Trial(condition, background, None)


def score(onsets: Sequence[float | None], stops: Sequence[float | None]) -> Row:
    """A stop before the onset, or more than a second after it, is a miss."""
    pairs = list(zip(onsets, stops, strict=True))
    delays = [stop - onset for onset, stop in pairs if onset is not None and stop is not None]
    hits = [delay for delay in delays if 0 <= delay <= WINDOW_SECONDS]
    interrupted = sum(onset is not None for onset in onsets)
    false_stops = sum(onset is None and stop is not None for onset, stop in pairs)
    return {
        "trials": len(pairs),
        "stopped in 1 s %": 100 * len(hits) / interrupted,
        "false stops %": 100 * false_stops / (len(pairs) - interrupted),
        "F1": 200 * len(hits) / (len(hits) + interrupted + false_stops),
        "median stop s": float(np.median(hits)) if hits else None,
    }


def evaluate_barge_in(
    voice: Voice,
    listener: Listener,
    sentences: Sequence[str],
    words: Sequence[np.ndarray],
    noises: Sequence[np.ndarray],
    seed: int,
) -> Report:
    if not all(len(clip) for clip in (*words, *noises)):
        raise DuologueError("A word or noise recording is empty. Remove it.")
    rng, items = np.random.default_rng(seed), []
    for index, word in enumerate(tqdm(words, unit="word", disable=None)):
        text = sentences[index % len(sentences)]
        playback = voice.speak(text, seed=index).audio
        for trial in _trials(rng, word, noises[index % len(noises)], len(playback)):
            with listener.session() as ears:
                events = ears.feed(trial.mic, playback)
            items.append({
                "word": index,
                "condition": trial.condition,
                "onset": trial.onset_seconds,
                "voice's IRQ": voice.speak(text, trial.mic, seed=index).interrupted_at,
                "listener": next((e.time for e in events if e.type == "interrupted"), None),
            })  # fmt: skip
    rows = []
    for stopper in ("voice's IRQ", "listener"):
        for condition in ("clean", "noise"):
            chosen: list[Row] = [item for item in items if item["condition"] == condition]
            scores = score([item["onset"] for item in chosen], [item[stopper] for item in chosen])
            rows.append({"stopped by": stopper, "condition": condition, **scores})
    return Report("barge-in", rows, items)
