"""The LSLM voice for callers: text in, speech out, until it ends or samples IRQ."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from duologue.audio import FRAME_SAMPLES, FRAME_SECONDS
from duologue.audio.samples import as_samples, whole_frames
from duologue.checkpoints.loading import Device
from duologue.checkpoints.own import load_lslm
from duologue.errors import DuologueError
from duologue.files import StrPath
from duologue.models.listener import INTERRUPTING, TALKING
from duologue.models.lslm import Lslm
from duologue.runtime.codec import CHUNK_FRAMES, Codec, load_codec
from duologue.runtime.generator import Generator, Step
from duologue.runtime.inference import inference
from duologue.runtime.listener import Listener
from duologue.runtime.results import Speech, Word
from duologue.runtime.sampling import Sampling
from duologue.runtime.session import check_speech, seeded
from duologue.runtime.timbres import Timbres
from duologue.runtime.together import Row, Steps, Work, advance, run_alone
from duologue.runtime.turns import TurnRules
from duologue.runtime.turnstile import THINKING
from duologue.streams import SAMPLE
from duologue.text.phrases import PhraseCutter, unwrapped
from duologue.text.pronounce import Phrase, pronounce
from duologue.text.spelling import is_readable

_TEMPERATURES, _TOP_K = (0.5, 0.0), 32  # of the semantic code, and of the acoustic ones
_BLEND = 0.5
_PIECE_CHARACTERS = 40  # a long text is cut as it is needed, so that its first audio comes at once
_MOST_ROWS = 16  # phrases that are made at once
_FADE_SAMPLES = 120
_PACE = 0.8  # slower than predicted is clearer
# Of the listener head's logit. IRQ is drawn at every frame, so a small chance would add up.
_HEAD_WEIGHT = 16.0
_SURE = TurnRules()


class _Wanted(NamedTuple):
    """What one utterance's next frame is made from."""

    row: Row
    text: Tensor  # [1, 1, width]
    uniform: np.ndarray  # [codebooks]
    heard: Tensor | None  # [1, 1, listener's width]


class _Drawn(NamedTuple):
    latent: Tensor  # [1, 1, decoder's width]
    is_irq: bool
    irq_probability: float


class Utterance:
    """Speaks phrases one frame at a time. Its words are timed from its first frame."""

    def __init__(
        self,
        voice: Voice,
        rng: np.random.Generator,
        speed: float = 1.0,
        voice_name: str | None = None,
    ) -> None:
        self._voice, self._model, self._timbre = voice, voice.model, voice.timbres[voice_name]
        self._device, self._rng, self._speed = voice.codec.device, rng, speed
        self._decoder = Row(voice.codec.model.decoder.init_state(1))
        self.phrases: deque[Phrase] = deque()
        self._text: deque[Tensor] = deque()  # what is left of the current phrase, by frame
        self._coming: deque[Word] = deque()
        self._latents: list[Tensor] = []  # made and not yet decoded
        self.irq_probabilities: list[float] = []  # at each step, before any temperature
        self._last_audio = np.zeros(_FADE_SAMPLES, np.float32)
        self._frames, self._piece_frames = 0, 1

    @property
    def seconds(self) -> float:
        return self._frames * FRAME_SECONDS

    @property
    def has_more(self) -> bool:
        return bool(self._text or self.phrases)

    @inference
    def _begin(self, phrase: Phrase, ahead_frames: int = 0) -> None:
        model = self._model
        ids = torch.tensor([model.phoneme_ids(phrase.phonemes)], device=self._device)
        features, log_seconds = model.text(ids, self._timbre)
        seconds = log_seconds.exp().clamp(0.01, 1) / (_PACE * self._speed)
        edges = (self._frames + ahead_frames) * FRAME_SECONDS + np.cumsum([0, *seconds[0].tolist()])
        frames = math.ceil((edges[-1] - edges[0]) / FRAME_SECONDS)
        seconds[0, -1] += frames * FRAME_SECONDS - (edges[-1] - edges[0])
        self._text.extend(model.frame_text(features, seconds, frames, self._timbre).split(1, 1))
        for text, (first, end) in zip(phrase.words, phrase.spans, strict=True):
            self._coming.append(
                Word(text, round(float(edges[first]), 3), round(float(edges[end]), 3), "model")
            )
        self._row = Row(self._voice.generator.init_state(1))

    def _wanted(self, text: Tensor, heard: Tensor | None) -> _Wanted:
        uniform = self._rng.random(self._model.config.codebooks, np.float32)
        return _Wanted(self._row, text, uniform, heard)

    def _side_by_side(self, phrases: list[Phrase]) -> Iterator[Tensor]:
        """The latents that `step` would give one by one, since each phrase starts afresh."""
        plans: list[list[_Wanted]] = []
        for phrase in phrases:
            with THINKING.turn():
                self._begin(phrase, sum(map(len, plans)))
            plans.append([self._wanted(text, None) for text in self._text])
            self._text.clear()
        made: dict[Row, list[Tensor]] = {plan[0].row: [] for plan in plans}
        for step in itertools.zip_longest(*plans):
            live = [wanted for wanted in step if wanted]
            with THINKING.turn():
                for wanted, drawn in zip(live, self._voice._draw(live), strict=True):
                    made[wanted.row].append(drawn.latent)
            if step[0]:
                yield made[step[0].row].pop()
        yield from itertools.chain(*made.values())

    def read(self, phrases: Iterable[Phrase]) -> Iterator[np.ndarray]:
        """Speak without listening. Batches and pieces grow from one, so it begins at once."""
        rest, rows = iter(phrases), 1
        while group := list(itertools.islice(rest, rows)):
            for latent in self._side_by_side(group):
                self._latents.append(latent)
                self._frames += 1
                if len(self._latents) == self._piece_frames:
                    yield self._piece()
            rows = min(4 * rows, _MOST_ROWS)
        if self._latents:
            yield self._piece()

    def _piece(self) -> np.ndarray:
        self._piece_frames = min(2 * self._piece_frames, CHUNK_FRAMES)
        with THINKING.turn():
            return run_alone(self.take_audio())

    def step(self, heard: Tensor | None) -> Steps[bool]:
        """Make one frame, given the listener's latest features. False if it sampled IRQ instead."""
        if not self._text:
            self._begin(self.phrases.popleft())
        drawn = yield Work(self._voice._draw, self._wanted(self._text[0], heard))
        self.irq_probabilities.append(drawn.irq_probability)
        if drawn.is_irq:
            return False
        self._text.popleft()
        self._latents.append(drawn.latent)
        self._frames += 1
        return True

    def wait(self) -> None:
        """Let a frame pass in silence, between phrases."""
        self._frames += 1

    def take_audio(self) -> Steps[np.ndarray]:
        """Decode the frames that were made since the last call."""
        if not self._latents:
            return np.zeros(0, np.float32)
        audio = yield Work(self._voice._decode, (self._decoder, self._latents))
        self._latents, self._last_audio = [], audio[-_FADE_SAMPLES:].copy()
        return audio

    def take_words(self) -> list[Word]:
        """The words that were finished since the last call."""
        words = []
        while self._coming and self._coming[0].end <= self.seconds + 1e-3:
            words.append(self._coming.popleft())
        return words

    def stop(self) -> tuple[np.ndarray, list[Word]]:
        """Five milliseconds that bring the waveform to rest, and a word that was mostly said."""
        fade = self._last_audio[::-1] * np.linspace(1, 0, _FADE_SAMPLES, dtype=np.float32)
        now = round(self.seconds, 3)
        mostly_said = [word for word in self._coming if word.start + word.end < 2 * now]
        return fade, [
            Word(word.text, word.start, min(word.end, now), "model") for word in mostly_said
        ]


def check_readable(words: Iterable[str]) -> None:
    if unreadable := next((w for w in words if not (w.isascii() or is_readable(w))), None):
        raise DuologueError(
            f"The voice reads English in Latin letters, and cannot read {unreadable!r}."
        )


def _phrases(text: str | Iterable[str]) -> Iterator[Phrase]:
    """A whole text is checked before any of it is said."""
    pieces, cutter, empty = text, PhraseCutter(), True
    if isinstance(text, str):
        text = unwrapped(text)
        check_readable(text.split())
        starts = range(0, len(text), _PIECE_CHARACTERS)
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in starts)
    for piece in itertools.chain(pieces, "\n"):
        for words in cutter.feed(piece):
            check_readable(words)
            if phrase := pronounce(words):
                empty = False
                yield phrase
    if empty:
        raise DuologueError("The text has no words to say.")


def _claim(logits: Tensor) -> Tensor:
    """The listener head's logits, [B, 1, outputs] -> above 0 where the listener would interrupt."""
    talking = logits[..., TALKING if logits.shape[-1] > TALKING else INTERRUPTING]
    talks, interrupts = (
        math.log(p / (1 - p)) for p in (_SURE.sure_talking, _SURE.sure_interrupting)
    )
    return torch.minimum(talking - talks, logits[..., INTERRUPTING] - interrupts)


@dataclass(frozen=True, kw_only=True)
class _Kept(Sampling):
    """Keeps the logits that it draws from."""

    logits: list[Tensor]

    def draw(self, logits: Tensor, uniform: Tensor) -> Tensor:
        self.logits.append(logits)
        return super().draw(logits, uniform)


class Voice:
    def __init__(self, model: Lslm, codec: Codec, voice: StrPath | None = None) -> None:
        """`voice` is the timbre that it has unless asked for another: a name or a recording."""
        self.model, self.codec, self.generator = model, codec, Generator(model.lm)
        self.listener, self.voices = Listener(model.listener), model.config.speakers
        self._vectors = codec.model.codebook_vectors()
        self.timbres = Timbres(model, codec, voice)

    @inference
    def _draw(self, wanted: list[_Wanted]) -> list[_Drawn]:
        """A frame for each utterance. They all listen, or none does."""
        model, device, irq = self.model, self.codec.device, self.model.config.irq
        rows, texts, numbers, features = zip(*wanted, strict=True)
        uniform = torch.from_numpy(np.stack(numbers)).to(device)
        heard = None if features[0] is None else torch.cat(features)
        text, (early, middle, bias) = torch.cat(texts), model.fuse(heard)
        bias = torch.zeros(len(rows), 1, irq + 1, device=device) if bias is None else bias
        if heard is None:
            bias[..., irq] = -torch.inf
        elif model.config.head_votes:
            bias[..., irq] += _HEAD_WEIGHT * _claim(model.listener.head(heard))
        logits: list[Tensor] = []
        first, rest = (_Kept(temperature=t, top_k=_TOP_K, logits=logits) for t in _TEMPERATURES)
        free = torch.full(uniform.shape, SAMPLE, device=device)
        added = text if early is None else text + early
        step = Step(free, uniform, first, rest, added, middle, first_bias=bias)
        codes = advance(self.generator.step, step, rows).frame
        chances = logits[0].softmax(-1)[:, 0, irq].tolist()
        logits[0] = logits[0][..., :irq]
        latents = self._blend(codes.clamp(max=irq - 1), torch.cat(logits, 1)).split(1)
        return list(map(_Drawn, latents, (codes[:, 0] == irq).tolist(), chances, strict=True))

    def _blend(self, codes: Tensor, logits: Tensor) -> Tensor:
        """Codes [B, K] and their logits [B, K, size] -> the decoder's input, [B, 1, width]

        Each code's vector moves towards the one that the model expected. That takes out much of
        the noise of quantizing and of choosing, and Mimi's decoder accepts any vector.
        """
        mimi, levels = self.codec.model, torch.arange(codes.shape[1], device=codes.device)
        best, likely = logits.topk(_TOP_K)
        expected = best.softmax(-1)[:, :, None] @ self._vectors[levels[:, None], likely]
        vectors = torch.lerp(self._vectors[levels, codes], expected[:, :, 0], _BLEND)
        semantic = mimi.semantic.project_out(vectors[:, :1].contiguous())
        return mimi.acoustic.project_out(vectors[:, 1:].sum(1, keepdim=True), semantic)

    @inference
    def _decode(self, items: list[tuple[Row, list[Tensor]]]) -> list[np.ndarray]:
        """Each utterance's decoder and its new frames. Those that bring as many go together."""
        audio: dict[Row, np.ndarray] = {}
        for count in {len(frames) for _, frames in items}:
            alike = {row: torch.cat(frames, 1) for row, frames in items if len(frames) == count}
            made = advance(self.codec.model.decoder, torch.cat([*alike.values()]), [*alike])
            audio.update(zip(alike, made.cpu().numpy(), strict=True))
        return [audio[row] for row, _ in items]

    def speak(
        self,
        text: str,
        listen: ArrayLike | None = None,
        *,
        seed: int | None = 0,
        speed: float = 1.0,
        voice: str | None = None,
        write: Callable[[np.ndarray], object] | None = None,
    ) -> Speech:
        """`listen` is what the microphone hears from the moment that the speech begins.

        `voice` is one of `voices`. With `write`, the audio goes there and is not kept.
        """
        check_speech(text, speed)
        utterance = Utterance(self, seeded(seed), speed, voice)
        pieces, stopped_at = [np.zeros(0, np.float32)], None
        write = write or pieces.append
        if listen is None:
            for audio in utterance.read(_phrases(text)):
                write(audio)
        else:
            stopped_at = run_alone(self.speaking(text, listen, utterance, write))
        if stopped_at is None:
            words = utterance.take_words()
        else:
            fade, words = utterance.stop()
            write(fade)
        return Speech(np.concatenate(pieces), words, stopped_at)

    def stream(
        self,
        text: str | Iterable[str],
        *,
        seed: int | None = 0,
        speed: float = 1.0,
        voice: str | None = None,
    ) -> Iterator[np.ndarray]:
        """80 ms of audio at a time. The text may come in pieces, as a chat model writes it."""
        check_speech(text if isinstance(text, str) else "", speed)
        utterance = Utterance(self, seeded(seed), speed, voice)
        for phrase in _phrases(text):
            utterance.phrases.append(phrase)
            while utterance.has_more:
                run_alone(utterance.step(None))
                yield run_alone(utterance.take_audio())

    def speaking(
        self,
        text: str,
        listen: ArrayLike,
        utterance: Utterance,
        write: Callable[[np.ndarray], object],
    ) -> Steps[float | None]:
        """Speak while listening, a frame at a time. -> when it was interrupted"""
        ears, silence = self.listener.session(), np.zeros(FRAME_SAMPLES, np.float32)
        mic = iter(whole_frames(as_samples(listen, "listen")).reshape(-1, FRAME_SAMPLES))
        heard = None
        for phrase in _phrases(text):
            utterance.phrases.append(phrase)
            while utterance.has_more:
                if not (yield from utterance.step(heard)):
                    return round(utterance.seconds, 3)
                write(played := (yield from utterance.take_audio()))
                sounds = np.stack([next(mic, silence), played])
                heard = (yield from ears.hear(sounds[:, None])).features
        return None


def load_lslm_voice(
    source: StrPath = "voice",
    *,
    voice: StrPath | None = None,
    device: Device = "cpu",
    bits: int = 16,
) -> Voice:
    """The bundled voice, or a trained one from a folder or hub id."""
    codec = load_codec(device=device, bits=bits)
    model = load_lslm(source, codec.model.codebook_vectors(), bits=bits, device=device)
    return Voice(model, codec, voice)
