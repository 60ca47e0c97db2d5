"""The models that a server holds, and the sessions that any protocol can open on them."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from duologue.errors import DuologueError
from duologue.runtime.compact import Compact
from duologue.runtime.dictation import Dictation, StreamingDictation, WhisperDictation
from duologue.runtime.engine import Call
from duologue.runtime.listener import load_listener
from duologue.runtime.lm import LanguageModel
from duologue.runtime.moshi import Moshi
from duologue.runtime.personaplex import VoiceName
from duologue.runtime.precision import cost
from duologue.runtime.reading import PhraseReader, Reader, WordReader
from duologue.runtime.recognizer import Recognizer
from duologue.runtime.stt import StreamingRecognizer, SttSession
from duologue.runtime.tts import StreamingVoice, TtsSession
from duologue.runtime.voice import Voice
from duologue.serve.hub import Hub
from duologue.serve.line import Line
from duologue.serve.recorder import recording
from duologue.serve.settings import Settings

_USUAL_CALLERS = 4
_LARGE_BYTES = 1.5e9  # read for each frame: a CPU has no time for a second caller


@dataclass(frozen=True)
class Models:
    name: str
    dialogue: Compact | Moshi | None = None
    recognizer: Recognizer | StreamingRecognizer | None = None
    voice: Voice | StreamingVoice | None = None


def _default_callers(models: Models) -> int:
    lm = getattr(models.dialogue, "lm", None)
    if isinstance(lm, LanguageModel) and lm.codec.device.type == "cpu":
        steps = lm.settings.spoken_codebooks
        if cost(lm.model, steps, lm.bits, lm.cache_bits).frame_bytes > _LARGE_BYTES:
            return 1
    return _USUAL_CALLERS


def _known(voice: Voice, name: str | None) -> str | None:
    """Clients must name a voice, and name their own vendor's. Those select the default."""
    return name if name in voice.voices else None


class Service:
    def __init__(self, models: Models, settings: Settings) -> None:
        self.models, self.settings = models, settings
        self.hub = Hub(settings.callers or _default_callers(models))
        self._workers = ThreadPoolExecutor(self.hub.seats, "duologue-speech")
        if isinstance(models.dialogue, Moshi):
            models.dialogue.share(self.hub.seats)
        if isinstance(models.recognizer, StreamingRecognizer):
            self._recognizer_rows = models.recognizer.lm.batch(self.hub.seats)
        elif models.recognizer:
            voice = models.voice
            self._listener = voice.listener if isinstance(voice, Voice) else load_listener()

    @property
    def takes_prompts(self) -> bool:
        dialogue = self.models.dialogue
        if isinstance(dialogue, Moshi):
            return dialogue.lm.settings.model_type == "personaplex"
        return dialogue is not None

    @property
    def voices(self) -> tuple[str, ...]:
        dialogue = self.models.dialogue
        return dialogue.voice.voices if isinstance(dialogue, Compact) else ()

    def _lacks(self, ability: str, option: str) -> DuologueError:
        return DuologueError(f"{self.models.name} cannot {ability}. The server needs {option}.")

    def dialogue(self) -> Compact | Moshi:
        if not self.models.dialogue:
            raise self._lacks("hold a conversation", "another --model")
        return self.models.dialogue

    def recognizer(self) -> Recognizer | StreamingRecognizer:
        if not self.models.recognizer:
            raise self._lacks("transcribe", "--stt")
        return self.models.recognizer

    def voice(self) -> Voice | StreamingVoice:
        if not self.models.voice:
            raise self._lacks("read text aloud", "--tts")
        return self.models.voice

    def _open_call(
        self, prompt: str | None, voice: str | None, seed: int | None, sampling: dict[str, Any]
    ) -> Call:
        model = self.dialogue()
        if isinstance(model, Compact):
            return model.session(seed=seed, system_prompt=prompt, voice=_known(model.voice, voice))
        if prompt and not self.takes_prompts:
            raise DuologueError(f"{self.models.name} takes no role prompt. PersonaPlex does.")
        name = VoiceName(voice.removesuffix(".pt")) if voice and self.takes_prompts else None
        try:
            return model.session(seed=seed, system_prompt=prompt, voice=name, **sampling)
        except DuologueError as error:  # the caller is not told where the model lies
            source = str(model.lm.checkpoint.source)
            raise DuologueError(str(error).replace(source, self.models.name)) from error

    @asynccontextmanager
    async def call(
        self,
        *,
        prompt: str | None = None,
        voice: str | None = None,
        seed: int | None = None,
        **sampling: Any,
    ) -> AsyncIterator[Line]:
        """`sampling` is for the Moshi family."""
        async with AsyncExitStack() as stack:
            folder = self.settings.recordings
            seed = self.settings.seed if seed is None else seed
            recorder = stack.enter_context(recording(folder)) if folder else None
            opened = self.hub.line(partial(self._open_call, prompt, voice, seed, sampling))
            line = await stack.enter_async_context(opened)
            line.recorder = recorder
            yield line

    def open_dictation(self) -> Dictation:
        model = self.recognizer()
        if isinstance(model, StreamingRecognizer):
            return Dictation(StreamingDictation(SttSession(model.lm, self._recognizer_rows)))
        return Dictation(WhisperDictation(model, self._listener, self._workers))

    async def reader(
        self, name: str | None, speed: float = 1.0, embeddings: Tensor | None = None
    ) -> Reader:
        voice = self.voice()
        if isinstance(voice, StreamingVoice):
            opening = partial(voice.session, speed=speed)
            if embeddings is not None:
                opening = partial(TtsSession, voice.lm, embeddings.split(1), speed=speed)
            return WordReader(await asyncio.wrap_future(self._workers.submit(opening)))
        if embeddings is not None:
            raise DuologueError(f"{self.models.name} takes no voice embeddings.")
        return PhraseReader(voice, speed, _known(voice, name))

    async def each[Item](self, items: Iterator[Item]) -> AsyncIterator[Item]:
        """Make each item on a worker, in turn with other callers' items."""
        while True:
            item = await asyncio.wrap_future(self._workers.submit(next, items, None))
            if item is None:
                return
            yield item
