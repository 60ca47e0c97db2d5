"""From windows of the corpus to a model's streams, and from those to a batch."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import torch

from duologue.audio import FRAME_SECONDS
from duologue.checkpoints.kyutai_config import KyutaiConfig
from duologue.checkpoints.tokenizer import Tokenizer
from duologue.data.alignment import align
from duologue.data.corpus import Window
from duologue.data.shards import Record, unpack_text
from duologue.streams import ABSENT, BOS, EOS, EPAD, PAD, Layout
from duologue.train.dialogue.hearing import Stretch, stretches
from duologue.train.dialogue.recipe import DialogueRecipe
from duologue.train.task import Batch

Rng = np.random.Generator
# Sizes are rounded up to these, since the matrix library compiles a kernel for every new shape.
_ROUND_FRAMES, _ROUND_ROWS = 8, 32


def text_delay_frames(s: KyutaiConfig) -> int:
    """How far the text lags the audio. The model learns this delay, and `Layout` has the others."""
    seconds = s.stt_config.get("audio_delay_seconds", 0) - s.tts_config.get("audio_delay", 0)
    return round(seconds / FRAME_SECONDS)


class Sequences:
    def __init__(
        self,
        recipe: DialogueRecipe,
        settings: KyutaiConfig,
        tokenizer: Tokenizer,
        silence: np.ndarray | None = None,
    ) -> None:
        """`silence` [delay, K] is what a recognizer hears while it writes its last words."""
        self._recipe, self._settings, self._silence = recipe, settings, silence
        self._tokenizer, self._encode = tokenizer, functools.lru_cache(2**16)(tokenizer.encode)
        self.codebooks = max(settings.spoken_codebooks, settings.heard_codebooks)
        self._delay = text_delay_frames(settings)
        self.window_frames = recipe.sequence_frames - abs(self._delay)
        self.two_sides = settings.n_q == 2 * self.codebooks and recipe.user != "absent"

    def _text(self, record: Record, swapped: bool, shift_seconds: float) -> np.ndarray:
        speaks = self._settings.model_type == "tts"
        words, main = unpack_text(record["words"]).split(), record["main"] != swapped
        chosen = np.flatnonzero((main | (speaks and self.two_sides)) & self._recipe.inner_monologue)
        tokens = [self._encode(words[index]) for index in chosen]
        if speaks and self.two_sides:  # one row for both; BOS and EOS mark whose turn begins
            for i in np.flatnonzero(np.diff(main.astype(int), prepend=-1)[chosen]):
                tokens[i] = [BOS if main[i] else EOS, *tokens[i]]
        starts = record["times"][chosen, 0] + shift_seconds
        return align(tokens, starts, len(record["codes"]), always_epad=speaks)

    def row(self, window: Window, rng: Rng | None = None) -> tuple[np.ndarray, list[Stretch]]:
        """-> frames [T, S], and the user's words in them if the recipe learns from those.

        ABSENT is where a stream has nothing. `rng` varies the frames for training.
        """
        recipe, record, delay, k = self._recipe, window.record, self._delay, self.codebooks
        swap, mask, jitter = rng.random(3) if rng else (1, 1, 0.5)
        swapped = bool(
            swap < recipe.swap_share and len(record["user"]) and not record["main"].all()
        )
        text = self._text(record, swapped, (2 * jitter - 1) * recipe.text_jitter_seconds)
        # The last window ends with the recording, so it is as full as the others.
        start = round(window.place * max(0, len(text) - self.window_frames))
        length = min(len(text), self.window_frames) + abs(delay)
        frames = np.full((length, 1 + self._settings.n_q), ABSENT)
        text_late, audio_late = max(0, delay), max(0, -delay)
        text = np.concatenate([np.full(text_late, PAD), text[start:], np.full(audio_late, PAD)])
        if mask >= recipe.text_mask_share:
            frames[:, 0] = text[:length]
        sides = [record["codes"], record["user"]][:: -1 if swapped else 1][: 1 + self.two_sides]
        for side, codes in enumerate(filter(len, sides)):
            codes = codes[start : start + length - audio_late, :k]
            if self._silence is not None:
                codes = np.concatenate([codes, self._silence])[:length]
            frames[audio_late : audio_late + len(codes), 1 + side * k : 1 + (side + 1) * k] = codes
        if rng and recipe.user_mask_share and self.two_sides:
            user, share = frames[:, 1 + k :], rng.uniform(0, 2 * recipe.user_mask_share)
            user[(rng.random(user.shape) < share) | (rng.random((length, 1)) < share / 3)] = ABSENT
        if not (recipe.hearing_weight and self.two_sides):
            return frames, []
        heard = record["main"] == swapped
        words = list(itertools.compress(unpack_text(record["words"]).split(), heard))
        times = record["times"][heard] - (start - audio_late) * FRAME_SECONDS
        return frames, list(stretches(words, times, length, self._encode))

    def prose(self, windows: Sequence[Window], window_bytes: int) -> torch.Tensor:
        """-> [B, T] tokens, padded with ABSENT"""
        most, rows = self._recipe.sequence_frames, []
        for record, place, _ in windows:
            data = record["text"]
            start = round(place * max(0, len(data) - window_bytes))
            text = data[start : start + 2 * window_bytes].tobytes().decode(errors="ignore")
            text = text.split(maxsplit=1)[-1] if start and text.strip() else text  # half a word
            rows.append(np.array(self._tokenizer.encode(text)[:most] or [PAD]))
        return _padded(rows)


def _padded(rows: Sequence[np.ndarray], extra: int = 0) -> torch.Tensor:
    longest = max(map(len, rows))
    shape = len(rows), longest + -longest % _ROUND_FRAMES + extra, *rows[0].shape[1:]
    padded = np.full(shape, ABSENT)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def _chosen(weights: torch.Tensor, share: float = 1, rng: Rng | None = None) -> list[torch.Tensor]:
    """[N, K] -> the rows that count, or a share of them, and their weights, which sum to 1."""
    rows = np.flatnonzero(weights.any(1))
    if rng and share < 1:
        rows = np.sort(rng.permutation(rows)[: int(np.ceil(share * len(rows)))])
    filler = -len(rows) % _ROUND_ROWS if len(rows) else _ROUND_ROWS
    kept = torch.cat([weights[rows], weights.new_zeros(filler, weights.shape[1])])
    return [torch.from_numpy(np.pad(rows, (0, filler))), kept / kept.sum().clamp(min=1e-9)]


def collate(
    rows: Sequence[np.ndarray],
    layout: Layout,
    stream_weights: Sequence[float],
    padding_weight: float,
    depth_share: float = 1,
    rng: Rng | None = None,
    eagerness: float = 1,
) -> Batch:
    """Sequences [T, S] -> inputs, and for the text and the audio: positions, targets and weights.

    `stream_weights` has one for each audio stream that is predicted.
    """
    inputs, targets = layout.training_pair(_padded(rows, extra=1))
    lengths = torch.tensor([len(row) for row in rows])
    targets[torch.arange(targets.shape[1]) >= lengths[:, None]] = ABSENT
    # What the depth transformer reads at one position, the temporal one reads at the next.
    inputs, previous, targets = inputs[:, :-1], inputs[:, 1:].flatten(0, 1), targets[:, :-1]
    text, steps = targets[..., 0].flatten(), len(stream_weights)
    weights = torch.where((text == PAD) | (text == EPAD), padding_weight, 1.0) * (text != ABSENT)
    weights[text == EPAD] *= eagerness
    at, weights = _chosen(weights[:, None])
    batch = {"inputs": inputs, "frames": lengths.sum()}
    batch |= {"text_at": at, "text": text[at], "text_weights": weights[:, 0]}
    if steps:
        codes = targets[..., 1 : 1 + steps].flatten(0, 1)
        at, weights = _chosen(torch.tensor(stream_weights) * (codes != ABSENT), depth_share, rng)
        batch |= {"codes_at": at, "codes": codes[at], "code_weights": weights}
        batch["previous"] = previous[at, :steps]
    return batch
