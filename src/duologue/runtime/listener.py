"""The listener for callers: microphone and playback in, turn-taking events out."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from duologue.audio.samples import Framer, as_samples, level_db
from duologue.checkpoints.loading import Device
from duologue.checkpoints.own import load_listener_model
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.kernels.pool import workers_asleep
from duologue.models import listener as network
from duologue.runtime.inference import inference
from duologue.runtime.results import Event
from duologue.runtime.session import Session
from duologue.runtime.together import Row, Steps, Work, advance, run_alone
from duologue.runtime.turns import TurnRules, TurnTracker

_CHUNK_FRAMES = 64
_AUDIBLE_DB = -60
# What an echo canceller leaves of the playback is fainter than this, and still sounds like talk.
_SILENT_MIC_DB = -65


class Heard(NamedTuple):
    features: Tensor  # [1, frames, width], for a voice to fuse
    events: list[Event]
    probabilities: np.ndarray  # [frames, the head's outputs]


class ListenerSession(Session):
    def __init__(self, listener: Listener, tracker: TurnTracker) -> None:
        self._listener, self._row = listener, Row(listener.model.init_state(1))
        self._mic, self._playback = Framer(), Framer()
        self.tracker = tracker

    def feed(self, mic: ArrayLike, playback: ArrayLike | None = None) -> list[Event]:
        """`playback` is what went to the loudspeaker over the same time, if anything did."""
        self._check_open()
        mic = as_samples(mic, "mic")
        playback = np.zeros_like(mic) if playback is None else as_samples(playback, "playback")
        if len(mic) != len(playback):
            raise DuologueError(
                f"mic has {len(mic)} samples and playback {len(playback)}; they must cover the "
                "same time. Give zeros where nothing was played."
            )
        mic, playback = self._mic.push(mic), self._playback.push(playback)
        if not len(mic):
            return []
        with workers_asleep() if len(mic) == 1 else nullcontext():
            return [e for heard in self.hear_all(np.stack([mic, playback])) for e in heard.events]

    def hear_all(self, frames: np.ndarray) -> Iterator[Heard]:
        for start in range(0, frames.shape[1], _CHUNK_FRAMES):
            yield run_alone(self.hear(frames[:, start : start + _CHUNK_FRAMES]))

    def hear(self, frames: np.ndarray) -> Steps[Heard]:
        """Checked microphone and playback, [2, frames, 1920]."""
        mic_db, playback_db = level_db(frames)
        frames = np.stack([frames[0] * (mic_db > _SILENT_MIC_DB)[:, None], frames[1]])
        features, probabilities = yield Work(self._listener._hear, (self._row, frames))
        steps = zip(probabilities, (playback_db > _AUDIBLE_DB).tolist(), strict=True)
        events = [event for step in steps for event in self.tracker.step(*step)]
        return Heard(features, events, probabilities)

    def hear_words(self, transcript: str) -> None:
        """What a recogniser made of the turn so far. In a pause, it hastens or delays the end."""
        self._check_open()
        self.tracker.hear_words(transcript)


class Listener:
    def __init__(self, model: network.Listener) -> None:
        self.model = model

    def session(
        self, *, rules: TurnRules = TurnRules(), awaits_words: bool = False
    ) -> ListenerSession:
        """With `awaits_words`, only the longest pause ends a turn before `hear_words` is called."""
        return ListenerSession(self, TurnTracker(rules, awaits_words))

    @inference
    def _hear(self, items: list[tuple[Row, np.ndarray]]) -> list[tuple[Tensor, np.ndarray]]:
        rows, frames = zip(*items, strict=True)
        audio = torch.from_numpy(np.stack(frames)).flatten(2).to(self.model.window.device)
        features = advance(self.model, audio, rows)
        probabilities = self.model.head(features).sigmoid().cpu().numpy()
        return list(zip(features.split(1), probabilities, strict=True))


def load_listener(
    source: StrPath = "listener", *, device: Device = "cpu", bits: int = 16
) -> Listener:
    """The bundled listener, or the one in a folder or hub id that holds a listener or a voice."""
    return Listener(load_listener_model(source, bits=bits, device=device))
