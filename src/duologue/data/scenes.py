"""Listening scenes: a user, playback, its echo and noise, with what the listener should report."""

from dataclasses import dataclass

import numpy as np

from duologue.audio import FRAME_SAMPLES, SAMPLE_RATE_HZ
from duologue.audio.activity import TICK_SAMPLES, TICK_SECONDS, runs
from duologue.audio.samples import from_int16
from duologue.data import sounds
from duologue.data.clips import Clips
from duologue.data.shards import Record
from duologue.data.sounds import Rng, at_level

_TICKS_PER_FRAME = FRAME_SAMPLES // TICK_SAMPLES
_LINGER_TICKS = 16  # an interruption still counts for this long after its last sound
_JOINED_TICKS = 20  # speech after a shorter gap continues the same interruption
_UNSURE_TICKS = 3  # nobody can tell speech from a click sooner
_DECIDED_TICKS = 120  # silence after which a turn's end is no longer in question
IGNORED = -1


@dataclass(frozen=True)
class Scene:
    audio: np.ndarray  # [2, samples]: microphone and playback
    active: np.ndarray  # [ticks]: the user is making speech sounds
    in_turn: np.ndarray  # [ticks]: the user has begun and not finished

    def labels(self, delay_seconds: float) -> np.ndarray:
        """[frames, 3], as of each frame's end: speaking, interrupting, finished; or IGNORED."""
        ticks = np.zeros((len(self.active), 3), np.int64)
        speaking, interrupting, finished = ticks.T
        finished[:] = IGNORED
        # Frames end up to 80 ms after any instant, so take off half of that.
        delay = max(0, round(delay_seconds / TICK_SECONDS) - _TICKS_PER_FRAME // 2)
        onset, last_end = 0, -_JOINED_TICKS
        for start, end in runs(self.active):
            onset = onset if start - last_end < _JOINED_TICKS else start
            speaking[start:end] = 1
            speaking[start : start + _UNSURE_TICKS] = IGNORED
            interrupting[
                max(start, onset + delay) : max(end + _LINGER_TICKS, onset + delay + 8)
            ] = 1
            finished[start:end] = 0
            finished[end : end + _DECIDED_TICKS] = ~self.in_turn[end : end + _DECIDED_TICKS]
            last_end = end
        return ticks[_TICKS_PER_FRAME - 1 :: _TICKS_PER_FRAME]


def _pick(rng: Rng, records: list[Record]) -> Record:
    return records[rng.integers(len(records))]


def _place(track: np.ndarray, piece: np.ndarray, start: int) -> None:
    piece, start = piece[max(0, -start) :], max(0, start)
    track[start : start + len(piece)] += piece[: max(0, len(track) - start)]


def _speech(rng: Rng, record: Record) -> tuple[np.ndarray, np.ndarray]:
    """A clip at 0 dB, perhaps at another speed, without its room tone, or with a hesitation."""
    active = record["active"]
    audio = from_int16(record["audio"])
    if rng.random() < 0.4:
        factor = rng.uniform(0.87, 1.15)
        audio = sounds.sped_up(audio, factor)
        source = (np.arange(len(audio) // TICK_SAMPLES) * factor).astype(int)
        active = active[source.clip(max=len(active) - 1)]
    ticks = audio[: len(active) * TICK_SAMPLES].reshape(-1, TICK_SAMPLES)
    ticks = at_level(ticks, 0, ticks[active].ravel())
    pauses = runs(~active)[1:-1]
    hesitates = len(pauses) > 0 and rng.random() < 0.2
    if hesitates or rng.random() < 0.4:
        near = np.convolve(active, np.ones(13))[6:-6] > 0
        ticks = ticks * np.convolve(near, np.ones(3) / 3, "same").astype(np.float32)[:, None]
    if hesitates:
        where = [sum(pauses[rng.integers(len(pauses))]) // 2] * rng.integers(10, 50)
        ticks, active = np.insert(ticks, where, 0, axis=0), np.insert(active, where, False)
    return ticks.ravel(), active


def _user(rng: Rng, clips: Clips, ticks: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    audio = np.zeros(ticks * TICK_SAMPLES, np.float32)
    active, in_turn = np.zeros((2, ticks), bool)
    start = int(rng.uniform(-0.15, 0.6) * ticks) if rng.random() < 0.8 else ticks
    while start < ticks:
        pool = (clips.words, clips.utterances, clips.teacher)[rng.choice(3, p=[0.35, 0.57, 0.08])]
        speech, speaks = _speech(rng, _pick(rng, pool))
        first, last = np.flatnonzero(speaks)[[0, -1]]
        at = start - first
        if last - first > ticks and not active.any() and rng.random() < 0.5:  # show its end
            at = int(rng.uniform(0.4, 0.9) * ticks) - last
        _place(audio, speech, at * TICK_SAMPLES)
        _place(active, speaks, at)
        _place(in_turn, np.ones(last + 1 - first, bool), at + first)
        start = at + last + _DECIDED_TICKS + rng.integers(0, 250)
    return audio, active, in_turn


def _playback(rng: Rng, clips: Clips, samples: int) -> np.ndarray:
    audio = np.zeros(samples, np.float32)
    pool = clips.teacher if rng.random() < 0.7 else clips.utterances
    start = int(rng.uniform(-0.3, 0.5) * samples)
    end = samples if rng.random() < 0.6 else int(rng.uniform(0.5, 1) * samples)
    while start < end:
        speech = at_level(from_int16(_pick(rng, pool)["audio"][:samples]), 0)
        _place(audio[:end], speech, start)
        start += len(speech) + int(rng.exponential(0.2) * SAMPLE_RATE_HZ)
    return audio


def _echo(rng: Rng, clips: Clips, playback: np.ndarray) -> np.ndarray:
    if rng.random() < 0.3:  # an overdriven loudspeaker
        playback = np.tanh(playback * np.float32(rng.uniform(0.2, 0.8)))
    response = sounds.room_response(rng)
    if rng.random() < 0.6:
        response = sounds.convolved(response, from_int16(_pick(rng, clips.responses)["audio"]))
    delay = int(min(rng.exponential(0.1), 0.5) * SAMPLE_RATE_HZ)
    echo = sounds.convolved(playback, np.pad(response, (delay, 0)))
    return at_level(echo, 0, echo[playback != 0])


def _noise(rng: Rng, clips: Clips, samples: int) -> np.ndarray:
    draw = rng.random()
    if draw < 0.1:
        return sounds.steady_noise(rng, samples)
    if draw < 0.35:
        return at_level(sounds.scattered_sounds(rng, samples), -3)
    audio = np.zeros(samples, np.float32)
    start = int(rng.uniform(-0.3, 0.5) * samples) if rng.random() < 0.7 else 0
    while start < samples:
        piece = from_int16(_pick(rng, clips.noises)["audio"][: 2 * samples])
        piece = sounds.sped_up(piece, np.exp(rng.uniform(np.log(0.45), np.log(1.5))))
        _place(audio, piece[::-1] if rng.random() < 0.2 else piece, start)
        start += len(piece) + int(rng.exponential(0.5) * SAMPLE_RATE_HZ) + 1
    return at_level(audio, 0)


def make_scene(rng: Rng, clips: Clips, frames: int) -> Scene:
    samples = frames * FRAME_SAMPLES
    mic, active, in_turn = _user(rng, clips, frames * _TICKS_PER_FRAME)

    def gain(low_db: float, high_db: float) -> np.float32:
        return np.float32(10 ** (rng.uniform(low_db, high_db) / 20))

    for chance in (0.6, 0.15):  # levels are relative to the user's
        if rng.random() < chance:
            mic += _noise(rng, clips, samples) * (gain(-22, 0) if active.any() else gain(-12, 3))
    if rng.random() < 0.25:
        mic = sounds.convolved(mic, sounds.room_response(rng))
    playback = np.zeros(samples, np.float32)
    if rng.random() < 0.65:
        playback = _playback(rng, clips, samples)
        if playback.any() and rng.random() < 0.5:
            mic += _echo(rng, clips, playback) * gain(-28, -3)
    if rng.random() < 0.6:
        mic += sounds.steady_noise(rng, samples) * gain(-55, -20)
    if rng.random() < 0.3:
        mic = sounds.coloured(rng, mic)
    audio = np.stack([mic * gain(-46, -13), playback * gain(-32, -18)]).clip(-1, 1)
    return Scene(audio.astype(np.float32, copy=False), active, in_turn)


def make_scenes(
    rng: Rng, clips: Clips, count: int, frames: int, delay_seconds: float
) -> tuple[np.ndarray, np.ndarray]:
    """Audio [count, 2, samples] and labels [count, frames, 3]."""
    scenes = [make_scene(rng, clips, frames) for _ in range(count)]
    return np.stack([s.audio for s in scenes]), np.stack([s.labels(delay_seconds) for s in scenes])
