"""Speech to timed words, with Whisper."""

import copy
import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import soxr
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from duologue.audio import FRAME_SAMPLES, SAMPLE_RATE_HZ
from duologue.audio.activity import TICK_SAMPLES, runs, speech_ticks
from duologue.audio.samples import as_samples, level_db, regrouped
from duologue.checkpoints.hub import read_json, read_tokenizer
from duologue.checkpoints.loading import Device
from duologue.checkpoints.whisper import load_whisper, whisper_folder
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.layers.linear import argmax
from duologue.layers.transformer import Memory
from duologue.models.whisper import POSITION_SECONDS, RATE_HZ
from duologue.runtime.inference import inference
from duologue.runtime.results import Word
from duologue.runtime.sampling import Sampling
from duologue.runtime.turnstile import THINKING
from duologue.runtime.word_times import token_starts, without_silence

DEFAULT_RECOGNIZER = "openai/whisper-base"
_WINDOW_SECONDS = 30
_EARLIEST_CUT_SECONDS = 18
_QUICK_WINDOW_SECONDS, _QUICK_MARGIN_SECONDS = 12, 4
_LONG_PAUSE_SECONDS = 2
_SILENT_DB = -80
_ATTENTION_LEAD_SECONDS = 0.08  # ahead of the sound, measured on speech with known word times
# Whisper's own rules (Radford et al., §4.5): what counts as no speech, and as a failed decoding.
_NO_SPEECH, _UNLIKELY, _REPETITIVE = 0.6, -1.0, 2.4
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6)


class _Decoding(NamedTuple):
    tokens: list[int]
    queries: list[Tensor]  # cross-attention queries: for each step, each layer's
    failed: bool


class Recognizer:
    def __init__(self, source: StrPath, language: str | None, device: Device, bits: int) -> None:
        folder = whisper_folder(source)
        self.model, self._device = load_whisper(folder, bits=bits, device=device), device
        self._tokenizer = read_tokenizer(folder)
        settings = read_json(folder / "generation_config.json")
        token: Callable[[str], Any] = self._tokenizer.token_to_id
        self._start, self._end = token("<|startoftranscript|>"), token("<|endoftext|>")
        self._no_speech = token("<|nospeech|>") or token("<|nocaptions|>")
        languages = settings.get("lang_to_id") or {}
        self._task = [token("<|transcribe|>")] * bool(languages) + [token("<|notimestamps|>")]
        self._known = {name.strip("<|>"): [i] for name, i in languages.items()} or {"en": []}
        self._choose(language)
        self._allowed = torch.zeros(self.model.config.vocabulary, device=device)
        self._allowed[settings.get("suppress_tokens") or []] = -math.inf
        self._allowed[self._end + 1 :] = -math.inf
        decoder = self.model.config.decoder
        upper = [
            (n, head)
            for n in range(decoder.layers // 2, decoder.layers)
            for head in range(decoder.heads)
        ]
        self._alignment_heads = settings.get("alignment_heads") or upper

    def _choose(self, language: str | None) -> None:
        if language and language not in self._known:
            raise DuologueError(
                f"This model does not know the language {language!r}. Give a code such as en."
            )
        names = [language] if language else list(self._known)
        self.language = names[0] if len(names) == 1 else None  # None: it is detected
        self._languages = [token for name in names for token in self._known[name]]

    def for_language(self, language: str) -> Recognizer:
        """The same weights, told what they will hear."""
        other = copy.copy(self)
        other._choose(language)
        return other

    def transcribe(self, audio: ArrayLike, *, quick: bool = False) -> list[Word]:
        """`quick` pads a short clip to 12 s rather than 30, and tries again only if that fails."""
        return list(self.transcribe_stream([as_samples(audio)], quick=quick))

    def transcribe_stream(
        self, blocks: Iterable[np.ndarray], *, quick: bool = False
    ) -> Iterator[Word]:
        """Audio of any length, in flat memory."""
        start = 0
        for window in (piece for whole in _windows(blocks) for piece in _passages(whole)):
            with THINKING.turn() if quick else nullcontext():  # otherwise, a turn for each step
                words = self._window(window, quick)
            yield from (word.shifted(start / SAMPLE_RATE_HZ) for word in words)
            start += len(window)

    @inference
    def _window(self, audio: np.ndarray, quick: bool) -> list[Word]:
        seconds = len(audio) / SAMPLE_RATE_HZ
        if seconds < 0.1 or level_db(audio) < _SILENT_DB:
            return []
        resampled = soxr.resample(audio * (0.5 / np.abs(audio).max()), SAMPLE_RATE_HZ, RATE_HZ)
        short = max(_QUICK_WINDOW_SECONDS, math.ceil(seconds) + _QUICK_MARGIN_SECONDS)
        attempts = [(short, 0.0)] * (quick and short < _WINDOW_SECONDS)
        attempts += [(_WINDOW_SECONDS, temperature) for temperature in (0.0, *_RETRY_TEMPERATURES)]
        for padded_seconds, temperature in attempts:
            if temperature == 0:
                padded = np.pad(resampled, (0, padded_seconds * RATE_HZ - len(resampled)))
                with THINKING.turn():
                    encoded = self.model.encode(torch.from_numpy(padded)[None].to(self._device))
                    memory = self.model.decoder.remember(encoded)
            decoding = self._decode(memory, seconds, Sampling(temperature=temperature))
            if not decoding.failed:
                break
        if not decoding.tokens:
            return []
        return self._timed(decoding, encoded[:, : math.ceil(seconds / POSITION_SECONDS)], audio)

    def _decode(self, memory: Memory, seconds: float, sampling: Sampling) -> _Decoding:
        model, rng = self.model, np.random.default_rng(0)
        state = model.decoder.init_state(1)
        queries: list[Tensor] = []

        def step(tokens: list[int], memory: Memory) -> Tensor:
            nonlocal state
            with THINKING.turn():
                x, state = model.decode(torch.tensor([tokens], device=self._device), state, memory)
                return model.head(x[:, -1:])

        opening = step([self._start], memory)[0, 0]
        no_speech = float(opening.softmax(-1)[self._no_speech])
        language = [self._languages[argmax(opening[self._languages])]] if self._languages else []
        memory = memory._replace(queries=queries)
        tokens: list[int] = []
        pending, log_probability = language + self._task, 0.0
        # Even fast speech in a script of three tokens a letter stays below this limit.
        limit = min(model.config.decoder.context - 8, 16 + round(20 * seconds))
        while len(tokens) < limit:
            logits = step(pending, memory) + self._allowed
            token = int(sampling.draw(logits, torch.tensor(rng.random())))
            log_probability += float(logits.log_softmax(-1)[0, 0, token])
            if token == self._end:
                break
            tokens.append(token)
            pending = [token]
        unlikely = log_probability / (len(tokens) + 1) < _UNLIKELY
        text = self._tokenizer.decode(tokens).encode()
        failed = len(tokens) == limit or len(text) > _REPETITIVE * len(zlib.compress(text))
        # What it makes up for noise is either unlikely, endless, or a word or two.
        if no_speech > _NO_SPEECH and (unlikely or failed or len(text.split()) <= 2):
            return _Decoding([], [], False)
        return _Decoding(tokens, queries, failed)

    def _timed(self, decoding: _Decoding, encoded: Tensor, audio: np.ndarray) -> list[Word]:
        decoder, tokens = self.model.decoder, decoding.tokens
        layers, size = decoder.config.layers, decoder.config.width // decoder.config.heads
        keys = {n: decoder.block(n).cross_kv(encoded)[0] for n, _ in self._alignment_heads}
        weights = []
        for n, head in self._alignment_heads:
            columns = slice(head * size, (head + 1) * size)
            queries = torch.stack([q[0, -1, columns] for q in decoding.queries[n::layers]])
            weights.append((queries @ keys[n][:, columns].T / size**0.5).softmax(-1))
        seconds = len(audio) / SAMPLE_RATE_HZ
        starts = np.append(
            token_starts(torch.stack(weights).cpu().numpy()) * POSITION_SECONDS, seconds
        )
        starts += _ATTENTION_LEAD_SECONDS
        spaced = (self._tokenizer.decode([token]).startswith(" ") for token in tokens)
        edges = [i for i, space in enumerate(spaced) if space or i == 0] + [len(tokens)]
        bounds = np.array([edges[:-1], edges[1:]]).T
        spans = without_silence(starts[bounds].clip(max=seconds), audio).tolist()
        texts = [self._tokenizer.decode(tokens[first:end]).strip() for first, end in bounds]
        if not any(character.isalnum() for text in texts for character in text):
            return []
        return [
            Word(text, start, end, "user")
            for text, (start, end) in zip(texts, spans, strict=True)
            if text
        ]


def _passages(window: np.ndarray) -> list[np.ndarray]:
    """Cut at long pauses, after which Whisper is apt to stop or to skip a passage."""
    pauses = runs(speech_ticks(window)).ravel()[1:-1].reshape(-1, 2) * TICK_SAMPLES
    long = _LONG_PAUSE_SECONDS * SAMPLE_RATE_HZ
    return np.split(window, [end - long // 2 for start, end in pauses if end - start >= long])


def _windows(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Cut audio into pieces that Whisper can take, each at its quietest quarter of a second."""
    limit, earliest = _WINDOW_SECONDS * SAMPLE_RATE_HZ, _EARLIEST_CUT_SECONDS * SAMPLE_RATE_HZ
    audio = np.zeros(0, np.float32)
    for block in regrouped(blocks, limit):
        audio = np.concatenate([audio, block])
        while len(audio) > limit:
            power = np.square(audio[earliest:limit]).reshape(-1, FRAME_SAMPLES).mean(1)
            quietest = np.convolve(power, np.ones(3), "valid").argmin() + 1.5
            cut = earliest + round(quietest * FRAME_SAMPLES)
            yield audio[:cut]
            audio = audio[cut:]
    yield audio
