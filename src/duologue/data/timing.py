"""Placing a conversation's utterances in time: gaps, overlaps, backchannels and interruptions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from duologue.audio import FRAME_SAMPLES, FRAME_SECONDS, SAMPLE_RATE_HZ
from duologue.data.scripts import Message
from duologue.data.transcripts import TimedWord
from duologue.settings import require

Rng = np.random.Generator
Range = tuple[float, float]
_OPENING_SECONDS, _CLOSING_SECONDS = (0.3, 2.0), (0.8, 2.5)
_LONG_SECONDS = 1.8  # of a turn that others come into by chance
# Before anyone comes in, for whatever purpose: the moment must not tell a model which it is.
_HEARD_FIRST_SECONDS = 0.2
_BREAK_MARK = "-"
_BREATH_SECONDS = 0.1  # between two utterances of one speaker
_FADE_SAMPLES = 480


def check_ranges(settings: object) -> None:
    """Keys that end in `_share` are probabilities, and tuples of numbers are ranges."""
    values = vars(settings)
    shares = [name for name in values if name.endswith("_share")]
    require(settings, shares, "from 0 to 1", lambda value: 0 <= value <= 1)
    ranges = [name for name in values if name.endswith(("_seconds", "_db", "_scale", "speed"))]
    require(
        settings, ranges, "[lowest, highest]",
        lambda r: len(r) == 2 and r[0] <= r[1] and np.isfinite(r).all(),
    )  # fmt: skip
    require(settings, [n for n in ranges if "_db" not in n], "0 or more", lambda r: r[0] >= 0)


@dataclass(frozen=True, kw_only=True)
class Manner:
    """How one side takes its turns."""

    gap_seconds: Range = (0.1, 0.6)  # before a reply
    pause_seconds: Range = (0.3, 1.0)  # between two messages of its own
    overlap_share: float = 0.1  # of replies, which begin before the other has finished
    overlap_seconds: Range = (0.05, 0.3)
    interruption_share: float = 0.0  # of replies, which cut the other off
    yield_seconds: Range = (0.2, 0.5)  # for which it goes on when interrupted, to a word's end
    backchannel_share: float = 0.2  # of the other's longer turns
    backchannels: tuple[str, ...] = ("Mm-hm.", "Yeah.", "Right.", "Okay.", "I see.")
    speed: Range = (1.0, 1.0)  # drawn once for a conversation; the pitch moves with it

    def __post_init__(self) -> None:
        check_ranges(self)
        require(self, ["speed"], "within [0.5, 2]", lambda r: r[0] >= 0.5 and r[1] <= 2)
        require(self, ["backchannels"], "some words", lambda v: v or not self.backchannel_share)


class Utterance(NamedTuple):
    """Times are from its start. The audio may ring on past the end of the speech."""

    audio: np.ndarray
    words: list[TimedWord]
    seconds: float

    def _words_begun(self, seconds: float, end: float) -> list[TimedWord]:
        return [w._replace(end=min(w.end, end)) for w in self.words if w.start < seconds]

    def until(self, seconds: float) -> Utterance:
        """Through the word that is being said then, but for no more than another 0.3 s."""
        words = self._words_begun(seconds, seconds + 0.3)
        end = max([seconds, *(word.end for word in words)])
        if end >= self.seconds:
            return self
        audio = self.audio[: round(end * SAMPLE_RATE_HZ)]
        fade = (np.arange(len(audio), 0, -1, dtype=np.float32) / _FADE_SAMPLES).clip(max=1)
        return Utterance(audio * fade, words, end)

    def broken_off(self, seconds: float) -> Utterance:
        """At the nearest frame, and with no fade, so that its codes are those of the whole take.

        A mark ends the words. With it a model decides to stop in its text, and at any frame.
        """
        frames = max(1, round(seconds / FRAME_SECONDS))
        if (end := frames * FRAME_SECONDS) >= self.seconds:
            return self
        words = [*self._words_begun(end, end), TimedWord(_BREAK_MARK, end, end)]
        return Utterance(self.audio[: frames * FRAME_SAMPLES], words, end)


@dataclass
class _Placed:
    main: bool
    start: float
    utterance: Utterance

    @property
    def end(self) -> float:
        return self.start + self.utterance.seconds

    @property
    def open_from(self) -> float:
        """When the other side may come in."""
        return self.start + min(_HEARD_FIRST_SECONDS, self.utterance.seconds / 3)


class _Stage:
    def __init__(self, manners: Sequence[Manner], rng: Rng, on_frames: bool) -> None:
        self.manners, self.rng, self.on_frames = manners, rng, on_frames
        self.turns: list[_Placed] = []
        self.asides: list[_Placed] = []

    def take_turn(self, message: Message, utterance: Utterance) -> None:
        rng, manner = self.rng, self.manners[message.main]
        floor = self.turns[-1] if self.turns else None
        quiet = max((turn.end for turn in self.turns), default=0)
        if message.gap_seconds is not None:
            start = max(quiet + message.gap_seconds, floor.start if floor else 0)
        elif floor is None:
            start = rng.uniform(*_OPENING_SECONDS)
        elif floor.main == message.main:
            start = quiet + rng.uniform(*manner.pause_seconds)
        elif self._interrupts(message, floor):
            start = rng.uniform(floor.open_from, floor.start + 0.7 * floor.utterance.seconds)
        elif not message.timing and rng.random() < manner.overlap_share:
            start = max(quiet - rng.uniform(*manner.overlap_seconds), floor.start)
        else:
            start = quiet + rng.uniform(*manner.gap_seconds)
        start = max([start, *(turn.end for turn in self.turns if turn.main == message.main)])
        if message.main and self.on_frames:
            start = math.ceil(start / FRAME_SECONDS) * FRAME_SECONDS
        if floor and floor.main != message.main and message.timing != "reply":
            goes_on = rng.uniform(*self.manners[floor.main].yield_seconds)
            cut = Utterance.broken_off if floor.main and self.on_frames else Utterance.until
            floor.utterance = cut(floor.utterance, start + goes_on - floor.start)
        self.turns.append(_Placed(message.main, start, utterance))

    def _interrupts(self, message: Message, floor: _Placed) -> bool:
        if message.timing:
            return message.timing == "interruption"
        long = floor.utterance.seconds > _LONG_SECONDS
        return long and self.rng.random() < self.manners[message.main].interruption_share

    def comment(self, turn: _Placed, main: bool, utterance: Utterance) -> None:
        """A backchannel during this turn, if its speaker is free for long enough."""
        latest = max(turn.open_from, turn.end - utterance.seconds - _BREATH_SECONDS)
        own = [placed for placed in self.turns + self.asides if placed.main == main]
        for start in self.rng.uniform(turn.open_from, latest, 8).tolist():
            end = start + utterance.seconds + _BREATH_SECONDS
            if all(end <= other.start or other.end <= start for other in own):
                self.asides.append(_Placed(main, start, utterance))
                return


def stage(
    lines: Sequence[tuple[Message, Utterance]],
    manners: Sequence[Manner],
    backchannel: Callable[[bool], Utterance],
    rng: Rng,
    on_frames: bool = False,
) -> tuple[np.ndarray, list[TimedWord]]:
    """-> audio [2, samples] with the model first, and the words that were really said.

    `manners` are the user's and the model's. `backchannel` voices one for the model or the user.
    With `on_frames`, the model's turns wait for a frame to begin, and break off where one ends.
    """
    placing, written = _Stage(manners, rng, on_frames), []
    for message, utterance in lines:
        if message.timing == "backchannel" and placing.turns:
            written.append((placing.turns[-1], message.main, utterance))
        else:
            placing.take_turn(message, utterance)
    for comment in written:
        placing.comment(*comment)
    for turn in placing.turns:
        long = turn.utterance.seconds > _LONG_SECONDS
        if long and rng.random() < manners[not turn.main].backchannel_share:
            placing.comment(turn, not turn.main, backchannel(not turn.main))

    everything = placing.turns + placing.asides
    seconds = max(placed.end for placed in everything) + rng.uniform(*_CLOSING_SECONDS)
    audio, words = np.zeros((2, round(seconds * SAMPLE_RATE_HZ)), np.float32), list[TimedWord]()
    for placed in everything:
        sound, at = placed.utterance.audio, placed.start
        place = audio[int(not placed.main), round(at * SAMPLE_RATE_HZ) :][: len(sound)]
        place += sound[: len(place)]
        words += (
            TimedWord(t, at + a, at + b, placed.main) for t, a, b, _ in placed.utterance.words
        )
    return audio, sorted(words, key=lambda word: word.start)
