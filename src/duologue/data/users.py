"""What the user says in a listening scene: words, utterances, backchannels or a command phrase."""

from typing import NamedTuple

import numpy as np

from duologue.audio.activity import TICK_SAMPLES, runs
from duologue.audio.samples import from_int16
from duologue.data import sounds
from duologue.data.clips import Clips
from duologue.data.shards import Record, unpack_text
from duologue.data.sounds import Rng, at_level

DECIDED_TICKS = 120  # silence after which a turn's end is no longer in question
_PHRASE_END_TICKS = 25  # a command claims the floor only with its end


class Said(NamedTuple):
    audio: np.ndarray  # [ticks, 240]
    active: np.ndarray  # [ticks]: speech sounds
    claims: np.ndarray  # [ticks]: those of them that claim the floor
    goes_on: bool = False  # it ends in mid-sentence

    def part(self, start: int | None, end: int | None) -> Said:
        return Said(self.audio[start:end], self.active[start:end], self.claims[start:end])

    @property
    def span(self) -> tuple[int, int]:
        """The first and past-last tick of speech."""
        first, last = np.flatnonzero(self.active)[[0, -1]]
        return first, last + 1


def pick(rng: Rng, records: list[Record]) -> Record:
    return records[rng.integers(len(records))]


def place(track: np.ndarray, piece: np.ndarray, start: int) -> None:
    piece, start = piece[max(0, -start) :], max(0, start)
    track[start : start + len(piece)] += piece[: max(0, len(track) - start)]


def _clip(rng: Rng, audio: np.ndarray, active: np.ndarray) -> Said:
    """At 0 dB, and perhaps at another speed."""
    audio = from_int16(audio)
    if rng.random() < 0.5:
        factor = rng.uniform(0.85, 1.18)
        faster = sounds.sped_up(audio, factor)
        source = (np.arange(len(faster) // TICK_SAMPLES) * factor).astype(int)
        if (moved := active[source.clip(max=len(active) - 1)]).any():
            audio, active = faster, moved
    ticks = audio[: len(active) * TICK_SAMPLES].reshape(-1, TICK_SAMPLES)
    return Said(at_level(ticks, 0, ticks[active].ravel()), active, active)


def _gated(said: Said) -> Said:
    """Without the room's tone, as a noise suppressor leaves it."""
    near = np.convolve(said.active, np.ones(13))[6:-6] > 0
    gains = np.convolve(near, np.ones(3) / 3)[1:-1].astype(np.float32)
    return said._replace(audio=said.audio * gains[:, None])


def _short(rng: Rng, records: list[Record]) -> Said:
    record = pick(rng, records)
    said = _clip(rng, record["audio"], record["active"])
    return _gated(said) if rng.random() < 0.5 else said


def _with_pause(said: Said, at: int, ticks: int) -> Said:
    """The sound just before `at` fills it: a recording's end must not give the turn's end away."""
    tone = np.pad(said.audio[max(0, at - 6) : at].ravel(), (0, ticks * TICK_SAMPLES), "symmetric")
    filler = tone[-ticks * TICK_SAMPLES :].reshape(ticks, -1)
    if said.active[max(0, at - 10) : at].any():
        filler = np.zeros_like(filler)
    active = np.insert(said.active, [at] * ticks, False)
    return Said(np.concatenate([said.audio[:at], filler, said.audio[at:]]), active, active)


def _utterance(rng: Rng, clips: Clips, ticks: int, from_start: bool) -> Said:
    """No more of it than a scene can hold, perhaps with a hesitation."""
    pool = clips.teacher if rng.random() < 0.12 else clips.utterances
    # Long ones have the most pauses.
    record = max(
        (pick(rng, pool) for _ in range(rng.integers(1, 4))), key=lambda r: len(r["audio"])
    )
    active = record["active"]
    spare = max(0, np.flatnonzero(active)[-1] - ticks * 2 // 3)
    start = 0 if from_start else min(spare, int(rng.uniform(-0.3, 1.4) * spare))
    start = max(0, start)
    end = max(start, int(active.argmax())) + ticks + ticks // 4
    if not active[start:end].any():
        start, end = 0, len(active)
    audio = record["audio"][start * TICK_SAMPLES : end * TICK_SAMPLES]
    said = _clip(rng, audio, active[start:end])
    first, last = said.span
    if last - first > 100 and rng.random() < 0.3:
        pauses = [(a + b) // 2 for a, b in runs(~said.active) if first < a and b < last]
        near = rng.integers(first + 30, last - 60)
        dip = near + np.square(said.audio[near : near + 30]).sum(1).argmin()
        at = rng.choice(pauses) if pauses and rng.random() < 0.6 else dip
        said = _with_pause(said, int(at), int(rng.integers(15, 70)))
    said = _with_pause(said, len(said.active), DECIDED_TICKS)
    clause = "text" in record and unpack_text(record["text"]).endswith((",", ":", ";"))
    said = said._replace(goes_on=clause or bool(active[end:].any()))
    return _gated(said) if rng.random() < 0.4 else said


def _cut_short(rng: Rng, said: Said, shortest: int, longest: int) -> Said:
    said = said.part(None, said.span[0] + int(rng.integers(shortest, longest + 1)))
    return said._replace(
        audio=said.audio
        * np.linspace(len(said.audio) / 3, 0.2, len(said.audio), dtype=np.float32).clip(max=1)[
            :, None
        ]
    )


def _then(rng: Rng, first: Said, second: Said, longest_gap_ticks: int) -> Said:
    head = first.part(None, first.span[1] + 1)
    tail = second.part(max(0, second.span[0] - 1), None)
    gap = int(rng.random() ** 2 * longest_gap_ticks)
    silence = Said(np.zeros((gap, TICK_SAMPLES), np.float32), *np.zeros((2, gap), bool))
    audio, active, claims = (
        np.concatenate([p[i] for p in (head, silence, tail)]) for i in range(3)
    )
    return Said(audio, active, claims, second.goes_on)


def _unclaimed(said: Said) -> Said:
    return said._replace(claims=np.zeros_like(said.claims))


def _anything(rng: Rng, clips: Clips, ticks: int, from_start: bool) -> Said:
    draw = rng.random()
    if draw < 0.28 and clips.backchannels:
        said, draw = _unclaimed(_short(rng, clips.backchannels)), rng.random()
        if draw < 0.12:
            return _then(rng, said, _unclaimed(_short(rng, clips.backchannels)), 30)
        if draw < 0.27:
            return _then(rng, said, _utterance(rng, clips, ticks, True), 35)
        return _then(rng, said, _short(rng, clips.words), 25) if draw < 0.31 else said
    if draw < 0.39 and clips.lookalikes:
        return _short(rng, clips.lookalikes)
    if draw < 0.67:
        said = _short(rng, clips.words)
        return _cut_short(rng, said, 9, 22) if rng.random() < 0.15 else said  # a line drops out
    if draw < 0.73:  # the real words are few, so the starts of utterances stand in for others
        return _cut_short(rng, _utterance(rng, clips, 100, True), 28, 70)._replace(goes_on=True)
    return _utterance(rng, clips, ticks, from_start)


def _command_or_not(rng: Rng, clips: Clips, ticks: int, from_start: bool) -> Said:
    draw = rng.random()
    if draw < 0.55:
        return _unclaimed(_anything(rng, clips, ticks, from_start))
    said = _short(rng, clips.phrase[rng.integers(len(clips.phrase))])
    first, last = said.span
    if draw < 0.65:  # half of it, in the same voice
        middle = (first + last + 1) // 2
        half = said.part(None, middle) if rng.random() < 0.5 else said.part(middle - 1, None)
        return _then(rng, _unclaimed(half), _unclaimed(_short(rng, clips.words)), 40)
    said = said._replace(
        claims=said.active & (np.arange(len(said.active)) >= last - _PHRASE_END_TICKS)
    )
    if draw < 0.8:
        other = _unclaimed(_cut_short(rng, _utterance(rng, clips, 150, True), 30, 150))
        return _then(rng, *((said, other) if rng.random() < 0.5 else (other, said)), 30)
    return said


def user_track(rng: Rng, clips: Clips, ticks: int) -> tuple[Said, np.ndarray]:
    """All that is said, and the ticks at which the user has begun a turn and not finished it."""
    track = Said(np.zeros((ticks, TICK_SAMPLES), np.float32), *np.zeros((2, ticks), bool))
    in_turn = np.zeros(ticks, bool)
    start = int(rng.uniform(0, 0.45) * ticks) if rng.random() < 0.87 else ticks
    while start < ticks - 30:
        draw = _command_or_not if clips.phrase else _anything
        said = draw(rng, clips, ticks - start, bool(track.active.any()))
        first, last = said.span
        if last - first > 200 and not track.active.any():  # leave room for its end
            start = int(rng.integers(start // 3 + 1))
        for whole, piece in zip(track[:3], said[:3], strict=True):
            place(whole, piece, start - first)
        end = start + last - first
        in_turn[start : end + DECIDED_TICKS * said.goes_on] = True
        start = end + DECIDED_TICKS + int(rng.integers(0, 100))
    return track, in_turn
