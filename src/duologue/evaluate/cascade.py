"""The usual voice agent, as a baseline: Silero's timeout, Whisper, a chat model, then Piper."""

import re
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from duologue.audio import SAMPLE_RATE_HZ
from duologue.data.teacher import Teacher
from duologue.errors import DuologueError
from duologue.evaluate.vad import timeouts_seconds
from duologue.models.whisper import RATE_HZ
from duologue.runtime.chat import MAX_REPLY_TOKENS, Chat, Message
from duologue.runtime.compact import load_chat
from duologue.runtime.loaders import load_recognizer
from duologue.runtime.recording import BUFFER_SECONDS
from duologue.runtime.results import joined
from duologue.text.pronounce import pronounce

TIMEOUT_SECONDS = 0.5
_SENTENCE_END = re.compile(r"[.!?]\s")


class DuologueParts:
    """Whisper and the chat model exactly as `compact` runs them."""

    def __init__(
        self, recognizer: str, llm: str, llm_name: str | None, device: str, bits: int | None
    ) -> None:
        self._recognizer = load_recognizer(recognizer, device=device, bits=bits)
        self.chat = load_chat(llm, llm_name, device, bits or 8).conversation()

    def transcribe(self, audio: np.ndarray) -> str:
        return joined(self._recognizer.transcribe(audio, quick=True))


class TransformersParts:
    """Whisper and the chat model as `transformers` runs them, in bfloat16 and greedily."""

    def __init__(self, recognizer: str, llm: str, device: str) -> None:
        import transformers

        if "://" in llm:
            raise DuologueError("`transformers` cannot run a URL. Add: --cascades duologue")
        library: Any = transformers
        library.logging.set_verbosity_error()
        library.logging.disable_progress_bar()
        self._whisper, self._llm = (
            kind.from_pretrained(name, dtype=torch.bfloat16).to(device)
            for kind, name in (
                (library.WhisperForConditionalGeneration, recognizer),
                (library.AutoModelForCausalLM, llm),
            )
        )
        self._processor = library.WhisperProcessor.from_pretrained(recognizer)
        self._tokenizer = library.AutoTokenizer.from_pretrained(llm)
        self.chat: Chat = self

    def transcribe(self, audio: np.ndarray) -> str:
        narrow = soxr.resample(audio, SAMPLE_RATE_HZ, RATE_HZ)
        features = self._processor(narrow, sampling_rate=RATE_HZ, return_tensors="pt")
        features = features.input_features.to(self._whisper.device, self._whisper.dtype)
        return self._processor.decode(self._whisper.generate(features)[0], skip_special_tokens=True)

    def prepare(self, messages: list[Message]) -> None:
        """It keeps nothing between replies."""

    def reply(self, messages: list[Message]) -> Generator[str]:
        """No more than its first sentence, which is all that is timed."""
        prompt = self._tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        ).to(self._llm.device)

        def said(tokens: Tensor) -> str:
            fresh = tokens[0, prompt["input_ids"].shape[1] :]
            return self._tokenizer.decode(fresh, skip_special_tokens=True)

        def has_sentence(tokens: Tensor, scores: object) -> Tensor:
            return torch.tensor([bool(_SENTENCE_END.search(said(tokens)))], device=tokens.device)

        settings = {"max_new_tokens": MAX_REPLY_TOKENS, "do_sample": False}
        yield said(self._llm.generate(**prompt, **settings, stopping_criteria=[has_sentence]))


class Cascade:
    def __init__(
        self,
        transcribe: Callable[[np.ndarray], str],
        chat: Chat,
        piper: Teacher,
        system_prompt: str,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._transcribe, self._chat, self._piper, self._clock = transcribe, chat, piper, clock
        self._system: Message = {"role": "system", "content": system_prompt}

    def _first_sentence(self, heard: str) -> str:
        text = ""
        messages: list[Message] = [self._system, {"role": "user", "content": heard.strip()}]
        with closing(self._chat.reply(messages)) as pieces:
            for piece in pieces:
                if end := _SENTENCE_END.search(text := text + piece):
                    return text[: end.end()]
        return text

    def __call__(self, question: np.ndarray) -> np.ndarray:
        """The reply's first sentence, where it would be heard on the question's clock.

        Nothing runs before the timeout, so the question need not be played in real time. Earlier
        timeouts, in the question's pauses, are forgiven.
        """
        mic = np.pad(question, (0, round(4 * TIMEOUT_SECONDS * SAMPLE_RATE_HZ)))
        if not (timeouts := timeouts_seconds(mic, TIMEOUT_SECONDS)):
            return np.zeros_like(mic)
        self._chat.prepare([self._system])
        began = self._clock()
        heard = self._transcribe(mic[: round(timeouts[-1] * SAMPLE_RATE_HZ)])
        if not (phrase := pronounce(self._first_sentence(heard).split())):
            return np.zeros_like(mic)
        audio, _ = self._piper.say(phrase.phonemes)
        start_seconds = timeouts[-1] + self._clock() - began + BUFFER_SECONDS
        return np.pad(audio, (round(start_seconds * SAMPLE_RATE_HZ), 0))
