"""The two-channel TTS (Moshi, appendix C): one text stream, and audio for each of two speakers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from duologue.audio import FRAME_SECONDS
from duologue.errors import DuologueError
from duologue.runtime.codec import Codec, CodecStream
from duologue.runtime.lm import LanguageModel
from duologue.runtime.results import Word
from duologue.runtime.tts import StreamingVoice, TtsSession
from duologue.streams import BOS, EOS


class _Mixer(CodecStream):
    sides: np.ndarray  # [2, samples], of the latest call

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec, rows=2)

    def decode(self, codes: ArrayLike) -> np.ndarray:
        self.sides = self.decode_rows(np.array(np.split(np.asarray(codes), 2)))
        return self.sides.sum(0)


class DuetSession(TtsSession):
    """Its speech is the mix of both speakers. `next_turn` hands over to the other."""

    def __init__(self, lm: LanguageModel, **settings: Any) -> None:
        if settings.pop("codebooks", None):
            raise DuologueError(f"{lm.checkpoint.source} always uses all of its codebooks.")
        super().__init__(lm, [], **settings)
        self._decoder = self._mixer = _Mixer(lm.codec)
        self._takes_turns, self._turns = True, 0
        self.next_turn()

    def perform(self, turns: Sequence[tuple[bool, str]]) -> tuple[np.ndarray, list[Word]]:
        """Whether the model's voice says it, and the text -> audio [2, samples], and words."""
        speakers: list[Any] = []
        for index, (main, text) in enumerate(turns):
            if not index or main != turns[index - 1][0]:
                self._script.end_turn(BOS if main else EOS)
            self._script.write(f"{text} ")
            speakers += ["model" if main else "user"] * (self._script.words_left - len(speakers))
        words = zip(self.finish().words, speakers, strict=False)
        # A word is timed by its EPAD, which training puts in the frame before it.
        return self._mixer.sides, [replace(w.shifted(FRAME_SECONDS), speaker=s) for w, s in words]


class Duet(StreamingVoice):
    def session(self, **settings: Any) -> DuetSession:
        if self.voices:
            raise DuologueError(f"{self.lm.checkpoint.source} chooses its own two voices.")
        return DuetSession(self.lm, **settings)
