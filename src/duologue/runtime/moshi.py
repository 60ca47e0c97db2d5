"""Moshi, PersonaPlex and Hibiki, audio to audio. Nothing here decides whose turn it is."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from duologue.audio import FRAME_SAMPLES, FRAME_SECONDS
from duologue.audio.samples import level_db
from duologue.checkpoints.kyutai import KyutaiCheckpoint
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.runtime import personaplex
from duologue.runtime.engine import Call
from duologue.runtime.lm import LanguageModel, LmBatch, LmSession
from duologue.runtime.monologue import WordAssembler
from duologue.runtime.results import Frame
from duologue.runtime.together import Steps
from duologue.streams import EOS

# `busy` only tells a recording when to stop: once both sides have been quiet for this long.
_QUIET_FRAMES = 30
_AUDIBLE_DB = -50


class MoshiAgent:
    thinking = False

    def __init__(self, lm: LanguageModel, session: LmSession) -> None:
        self._settings, self._session = lm.settings, session
        self._codec = lm.codec.stream()
        self._words = WordAssembler(lm.checkpoint.tokenizer, "model")
        self._frames = self._quiet_frames = 0
        self._marks_end = self._translating = False

    @property
    def busy(self) -> bool:
        if self._settings.model_type == "hibiki":
            return self._translating or self._words.idle_frames < _QUIET_FRAMES
        return min(self._quiet_frames, self._words.idle_frames) < _QUIET_FRAMES

    def end_input(self) -> None:
        # Hibiki is told with a frame of its own, and answers with EOS when it has caught up.
        self._marks_end = self._translating = self._settings.model_type == "hibiki"

    def step(self, mic: np.ndarray, may_wait: bool) -> Steps[Frame]:
        s = self._settings
        self._frames += 1
        self._quiet_frames = 0 if level_db(mic) > _AUDIBLE_DB else self._quiet_frames + 1
        now = round(self._frames * FRAME_SECONDS, 3)
        if self._marks_end:
            codes, self._marks_end = np.full(s.heard_codebooks, s.card), False
        else:
            codes = (yield from self._codec.encoding(mic[None]))[0, : s.heard_codebooks, 0]
        if (tokens := (yield from self._session.stepping(codes))) is None:
            return Frame(now, np.zeros(FRAME_SAMPLES, np.float32))
        self._translating &= bool(tokens[0] != EOS)
        (audio,) = yield from self._codec.decoding(tokens[None, 1:, None])
        return Frame(now, audio, self._words.push(int(tokens[0]), now))

    def close(self) -> None:
        self._session.close()


class MoshiCall(Call):
    def __init__(self, lm: LanguageModel, session: LmSession) -> None:
        super().__init__(MoshiAgent(lm, session), realtime=True)  # it never has to wait
        self._tokenizer, self._session = lm.checkpoint.tokenizer, session

    def speak_now(self) -> None:
        self._session.speak_now()

    def say(self, text: str) -> None:
        """Put these words in the model's mouth, after any that it has been given before."""
        self._session.inject([self._tokenizer.encode(word) for word in text.split()])


class Moshi:
    def __init__(self, lm: LanguageModel, system_prompt: str | None, voice: StrPath | None) -> None:
        self.lm, self.system_prompt, self.voice = lm, system_prompt, voice
        self._shared: LmBatch | None = None
        self._prepare(1)

    def _prepare(self, callers: int) -> None:
        self.lm.codec.prepare(callers, self.lm.settings.spoken_codebooks)

    def share(self, callers: int) -> None:
        """Sessions without guidance now take rows of one batch, so there can be only so many."""
        self._shared = self.lm.batch(callers, pins=self.lm.settings.model_type == "personaplex")
        self._prepare(callers)

    def session(
        self,
        *,
        seed: int | None = None,
        system_prompt: str | None = None,
        voice: StrPath | None = None,
        realtime: bool | None = None,
        guidance: float = 1.0,
        **sampling: Any,
    ) -> MoshiCall:
        """`sampling` is as for `load_lm`'s sessions. `realtime` changes nothing for this model."""
        lm, prompted = self.lm, self.lm.settings.model_type == "personaplex"
        role, voice = system_prompt or self.system_prompt, voice or self.voice
        check_promptable(lm.checkpoint, role, voice)
        prompt = personaplex.prompt(lm, role or "", voice) if prompted else None
        batch = self._shared if guidance == 1 else None
        batch = batch or lm.batch(1, guidance=guidance, pins=prompted)
        with ExitStack() as undo:
            session = undo.enter_context(batch.session(seed=seed, **sampling))
            if prompt:
                session.prompt(*prompt)
            call = MoshiCall(lm, session)
            undo.pop_all()
        return call


def check_promptable(checkpoint: KyutaiCheckpoint, role: str | None, voice: StrPath | None) -> None:
    if (role or voice) and checkpoint.settings.model_type != "personaplex":
        raise DuologueError(f"{checkpoint.source} takes no role or voice prompt. PersonaPlex does.")
