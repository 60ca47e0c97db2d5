"""A Moshi-family model for callers who work in tokens."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor

from duologue.checkpoints.kyutai import KyutaiCheckpoint
from duologue.checkpoints.loading import Device
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.runtime.batch import Batch, Conditions, Request, Result, RowSettings
from duologue.runtime.codec import Codec, load_codec
from duologue.runtime.generator import Generator, Guidance
from duologue.runtime.precision import choose_precision
from duologue.runtime.sampling import Sampling
from duologue.runtime.session import Session, seeded
from duologue.runtime.together import Steps, Work
from duologue.streams import EPAD, PAD, SAMPLE

# Temperature and top-k for audio, then for text, where a model's configuration gives none.
_SAMPLING = {"stt": (0.0, 250, 0.0, 50), "tts": (0.6, 250, 0.6, 25), "hibiki": (0.8, 250, 0.8, 50)}
_DIALOGUE_SAMPLING = (0.8, 250, 0.7, 25)
_MOST_PADS = 8  # between injected words


class LmSession(Session):
    """One row of a batch."""

    def __init__(self, batch: LmBatch, row: int) -> None:
        self._batch, self.row = batch, row
        self.started = False
        self.pauses: np.ndarray | None = None  # each pause head's latest probability
        self._made: deque[np.ndarray] = deque()
        self._injected: deque[deque[int]] = deque()
        self._in_word = self._speak_now = False
        self._pads = self._skipped = 0

    def step(self, user_codes: ArrayLike | None = None) -> np.ndarray | None:
        """A frame of the user's codes -> text and audio tokens, or None while the delay fills."""
        return self._batch.step({self: user_codes})[self]

    def stepping(self, user_codes: ArrayLike | None) -> Steps[np.ndarray | None]:
        """`step`, in one model step with the batch's other sessions."""
        return (yield Work(self._batch._step_all, (self, user_codes)))

    def speak_now(self) -> None:
        """Force EPAD, after which the model begins a word."""
        self._speak_now = True

    def inject(self, words: Sequence[Sequence[int]]) -> None:
        """Have the model say these words, each a list of text tokens, at a pace of its choosing."""
        size = self._batch.lm.settings.text_card
        if not all(0 <= token < size for word in words for token in word):
            raise DuologueError(f"Text tokens must be from 0 to {size - 1}.")
        self._speak_now |= bool(words) and not self._injected
        self._injected.extend(deque(word) for word in words if word)

    @property
    def injecting(self) -> bool:
        return bool(self._injected)

    def prompt(self, frames: np.ndarray, embedded: Tensor | None = None) -> None:
        """Begin with these frames [T, all streams]. They are not given back."""
        if self.started:
            raise DuologueError("A prompt must come before the first step.")
        with self._batch.lock:
            self._batch.rows.prompt(self.row, frames, embedded)
        self._skipped = min(len(frames), self._batch.rows.generator.layout.longest_delay)

    def request(self, heard: np.ndarray | int) -> Request:
        instead = SAMPLE, SAMPLE, SAMPLE
        if self._speak_now:
            instead = EPAD, EPAD, EPAD
        elif self._injected:
            token = self._injected[0][0]
            padding = token if self._in_word or self._pads >= _MOST_PADS else SAMPLE
            instead = padding, padding, token
        self._instead = instead
        return Request(heard=heard, instead=instead)

    def absorb(self, result: Result) -> None:
        if self._speak_now:
            self._speak_now = False
        elif self._injected and self._instead[0] == SAMPLE and result.drawn_text in (EPAD, PAD):
            self._pads += 1
        elif self._injected:
            self._injected[0].popleft()
            self._in_word, self._pads = bool(self._injected[0]), 0
            if not self._in_word:
                self._injected.popleft()
        self.started, self.pauses = True, result.pauses
        if result.frame is not None and self._skipped:
            self._skipped -= 1
        elif result.frame is not None:
            self._made.append(result.frame[: 1 + self._batch.rows.generator.steps])

    def take(self) -> np.ndarray | None:
        return self._made.popleft() if self._made else None

    def close(self) -> None:
        if not self._closed:
            self._batch.rows.leave(self.row)
        super().close()


class LmBatch:
    """Sessions that share each model step. Others may be opened meanwhile, from any thread."""

    def __init__(self, lm: LanguageModel, rows: Batch) -> None:
        self.lm, self.rows, self.lock = lm, rows, threading.Lock()

    def session(self, *, seed: int | None = None, **settings: Any) -> LmSession:
        """See `LanguageModel.row_settings` for the settings."""
        with self.lock:
            return LmSession(self, self.rows.join(self.lm.row_settings(**settings), seeded(seed)))

    def _step_all(self, items: list[tuple[LmSession, ArrayLike | None]]) -> list[np.ndarray | None]:
        return list(self.step(dict(items)).values())

    def step(
        self, inputs: Mapping[LmSession, ArrayLike | None]
    ) -> dict[LmSession, np.ndarray | None]:
        """One frame for each of these sessions. The others pause."""
        heard = {session: self._heard(session, codes) for session, codes in inputs.items()}
        # The first position has no audio to read. Running it ahead lets every frame of the user's
        # be read as it arrives, in the layout that training used.
        for given in ({session: SAMPLE for session in heard if not session.started}, heard):
            if given:
                with self.lock:
                    results = self.rows.step({s.row: s.request(t) for s, t in given.items()})
                for session in given:
                    session.absorb(results[session.row])
        return {session: session.take() for session in inputs}

    def _heard(self, session: LmSession, codes: ArrayLike | None) -> np.ndarray | int:
        session._check_open()
        if session._batch is not self:
            raise DuologueError("That session belongs to another batch.")
        s = self.lm.settings
        if codes is None and self.rows.generator.steps == s.n_q:
            return SAMPLE
        array = np.asarray(codes)
        if array.shape != (s.heard_codebooks,) or array.dtype.kind not in "iu":
            raise DuologueError(
                f"The user's codes are {array.dtype} {list(array.shape)}; they must be "
                f"{s.heard_codebooks} integers, one frame."
            )
        if not 0 <= array.min() <= array.max() <= s.card:
            raise DuologueError(
                f"The user's codes are {array.tolist()}; they must be 0 to {s.card}."
            )
        return np.concatenate([np.full(1 + s.spoken_codebooks, SAMPLE), array.astype(np.int64)])


class LanguageModel:
    def __init__(
        self, checkpoint: KyutaiCheckpoint, device: Device, bits: int | None, cache_bits: int | None
    ) -> None:
        self.checkpoint, self.settings, self.device = checkpoint, checkpoint.settings, device
        self.bits, self.cache_bits = choose_precision(checkpoint, device, bits, cache_bits)
        self.model = checkpoint.load(bits=self.bits, device=device)

    @cached_property
    def codec(self) -> Codec:
        s = self.settings
        codebooks = max(s.spoken_codebooks, s.heard_codebooks)
        return load_codec(
            self.checkpoint.codec_source,
            codebooks=codebooks,
            device=self.device,
            bits=max(self.bits, 16),
        )

    def row_settings(
        self,
        *,
        temperature: float | None = None,
        text_temperature: float | None = None,
        top_k: int | None = None,
        text_top_k: int | None = None,
        conditions: Conditions | None = None,
    ) -> RowSettings:
        """Defaults are the model's own. `temperature` also sets the text's, if that is unset."""
        usual, theirs = (
            _SAMPLING.get(self.settings.model_type, _DIALOGUE_SAMPLING),
            self.settings.lm_gen_config,
        )

        def first(*choices: Any) -> Any:
            return next(choice for choice in choices if choice is not None)

        audio = Sampling(
            temperature=first(temperature, theirs.get("temp"), usual[0]),
            top_k=first(top_k, theirs.get("top_k"), usual[1]),
        )
        text = Sampling(
            temperature=first(
                text_temperature,
                temperature,
                theirs.get("temp_text"),
                theirs.get("text_temp"),
                usual[2],
            ),
            top_k=first(text_top_k, theirs.get("top_k_text"), usual[3]),
        )
        known = {condition.name: condition.values for condition in self.model.config.conditions}
        for name, value in (conditions or {}).items():
            if name not in known or (isinstance(value, str) and value not in (known[name] or ())):
                raise DuologueError(f"The model has no condition {name}={value}; it has {known}.")
        best, worst = ({"description": quality} for quality in ("very_good", "very_bad"))
        if "description" not in known:
            best, worst = {}, {}
        return RowSettings(
            text=text, audio=audio, conditions={**best, **(conditions or {})}, null_conditions=worst
        )

    def batch(
        self, size: int, *, both_sides: bool = False, guidance: float = 1.0, pins: bool = False
    ) -> LmBatch:
        """With `both_sides`, a model that has heads for the user generates them too."""
        s = self.settings
        if s.model_type == "tts":
            raise DuologueError(f"{self.checkpoint.source} is a TTS model. Use `load_voice`.")
        if both_sides and s.dep_q < s.n_q:
            raise DuologueError(f"{self.checkpoint.source} has no heads for the user's streams.")
        generator = Generator(
            self.model,
            steps=s.n_q if both_sides else s.spoken_codebooks,
            guidance=None if guidance == 1 else Guidance(guidance, guidance),
        )
        return LmBatch(self, Batch(generator, size, ring_bits=self.cache_bits, pins=pins))

    def session(
        self, *, both_sides: bool = False, guidance: float = 1.0, **settings: Any
    ) -> LmSession:
        return self.batch(1, both_sides=both_sides, guidance=guidance).session(**settings)


def load_lm(
    source: StrPath = "moshi",
    *,
    device: Device = "cpu",
    bits: int | None = None,
    cache_bits: int | None = None,
    base: StrPath | None = None,
) -> LanguageModel:
    """By default, at the highest precision that fits and keeps real time.

    `base` is the model that an adapter was trained on, if that was not moshiko.
    """
    return LanguageModel(KyutaiCheckpoint(source, base), device, bits, cache_bits)
