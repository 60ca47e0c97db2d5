"""What sessions report. Times are seconds from the start of the stream."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

EventType = Literal[
    "speech_started", "turn_ended", "transcribed", "interrupted",
    "reply_started", "reply_ended", "no_reply", "gap", "error",
]  # fmt: skip


@dataclass(frozen=True)
class Word:
    text: str
    start: float
    end: float
    speaker: Literal["model", "user"]

    def shifted(self, seconds: float) -> Word:
        return replace(self, start=round(self.start + seconds, 3), end=round(self.end + seconds, 3))


@dataclass(frozen=True)
class Event:
    type: EventType
    time: float
    message: str = ""  # of an error


@dataclass(frozen=True)
class Frame:
    """The answer to 80 ms of input. Its audio plays from `time`, where that input ends."""

    time: float
    audio: np.ndarray
    words: list[Word] = field(default_factory=list)  # of either speaker, as they become known
    events: list[Event] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The words that the model finishes in this frame, each after a space."""
        return "".join(f" {word.text}" for word in self.words if word.speaker == "model")


@dataclass(frozen=True)
class Speech:
    audio: np.ndarray
    words: list[Word]  # those that were really spoken
    interrupted_at: float | None


def joined(words: list[Word]) -> str:
    return " ".join(word.text for word in words)
