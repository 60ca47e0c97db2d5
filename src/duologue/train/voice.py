"""Teaching the voice: codes and durations from the teacher, and IRQ from listening scenes."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from duologue.checkpoints.mimi import load_mimi
from duologue.checkpoints.own import load_listener_model, load_tied_voice
from duologue.data.clips import Clips, load_clips
from duologue.data.scenes import make_scenes
from duologue.data.shards import Record, read_shards, unpack_text
from duologue.errors import DuologueError
from duologue.models.listener import INTERRUPTING
from duologue.models.lslm import Lslm
from duologue.models.tied import tie_
from duologue.streams import ABSENT, Layout
from duologue.train.loop import step_rng
from duologue.train.recipe import Recipe

_VALIDATION_SHARE = 100
_FRAME_DROPOUT = 0.1  # hides earlier codes, so that it leans on the text and survives its mistakes
# The depth transformer costs the most, so each step trains it on a sample of the frames: through
# its first steps, which decide what is understood, and fewer frames through all of them.
_FIRST_STEPS, _FIRST_STEPS_SHARE, _ALL_STEPS_SHARE = 3, 0.45, 0.25
_SCENE_FRAMES, _SCENES_PER_STEP, _SCENES_AT_ONCE = 160, 1, 16


def _padded(rows: list[Tensor], multiple: int, value: int = 0) -> Tensor:
    """Round lengths up, since the matrix library compiles a kernel for every new shape."""
    longest = max(len(row) for row in rows)
    filler = rows[0].new_zeros(longest + -longest % multiple, *rows[0].shape[1:])
    return pad_sequence([*rows, filler], True, value)[:-1]


class VoiceTask:
    def __init__(
        self, recipe: Recipe, corpus: Path, start_from: str | None, listener: str | None
    ) -> None:
        self._recipe = recipe
        records = list(read_shards(corpus / "codes"))
        held_out = records[::_VALIDATION_SHARE]
        del records[::_VALIDATION_SHARE]
        self._records = records or held_out, held_out
        vectors = load_mimi(bits=16).codebook_vectors()
        torch.manual_seed(recipe.seed)
        if start_from:
            self.model = load_tied_voice(start_from, vectors)
        else:
            symbols = {s for r in records + held_out for s in unpack_text(r["phonemes"])}
            self.model = Lslm(replace(recipe.voice, symbols="".join(sorted(symbols))))
            tie_(self.model.lm, vectors)
        self._layout = Layout(self.model.lm.config.streams)
        self._heard = None
        if recipe.listens:
            if not listener:
                raise DuologueError(
                    "This recipe listens, so it needs --listener with a trained one."
                )
            self.model.use_listener(
                load_listener_model(listener, bits=None), recipe.interrupt_delay_seconds
            )
            counts = recipe.steps * _SCENES_PER_STEP, recipe.steps * _SCENES_PER_STEP // 16
            self._heard = list(map(self._listen, load_clips(corpus), counts))
        self.model.listener.requires_grad_(False)
        self.model.fusion.requires_grad_(recipe.listens)
        self._epoch = functools.lru_cache(4)(self._plan_epoch)

    @torch.no_grad()
    def _listen(self, clips: Clips, count: int) -> tuple[Tensor, Tensor]:
        """Scenes end to end: the frozen encoder's features, and where IRQ is due.

        Their playback is other speech than the voice's, so its own codes cannot leak through it.
        """
        listener, rng = self.model.listener, np.random.default_rng(self._recipe.seed)
        features, due = [], []
        for _ in range(count // _SCENES_AT_ONCE + 1):
            delay_seconds = self._recipe.interrupt_delay_seconds
            audio, labels = make_scenes(rng, clips, _SCENES_AT_ONCE, _SCENE_FRAMES, delay_seconds)
            state = listener.init_state(len(audio), streaming=False)
            features.append(listener(torch.from_numpy(audio), state)[0].flatten(0, 1))
            due.append(torch.from_numpy(labels[..., INTERRUPTING] == 1).flatten())
        return torch.cat(features), torch.cat(due)

    def _plan_epoch(self, epoch: int, validation: bool) -> list[list[Record]]:
        """Batches of utterances of like length. Every epoch has the same number of them."""
        records, rng = self._records[validation], step_rng(self._recipe, epoch, validation)
        lengths = np.array([-(-len(record["codes"]) // 4) * 4 for record in records])
        batches: list[list[Record]] = [[]]
        for index in np.argsort(lengths + rng.random(len(records))):
            if batches[-1] and (len(batches[-1]) + 1) * lengths[index] > self._recipe.batch_frames:
                batches.append([])
            batches[-1].append(records[index])
        return [batches[index] for index in rng.permutation(len(batches))]

    def batch(self, step: int, validation: bool) -> dict[str, Tensor]:
        epoch, index = divmod(step, len(self._epoch(0, validation)))
        records, rng = (
            self._epoch(epoch, validation)[index],
            step_rng(self._recipe, step, validation),
        )
        ids = [torch.tensor(self.model.phoneme_ids(unpack_text(r["phonemes"]))) for r in records]
        codes = _padded([torch.tensor(r["codes"]).long() for r in records], 4, ABSENT)
        inputs, targets = self._layout.training_pair(codes)
        rows, frames, _ = codes.shape
        if not validation:
            inputs[:, 1:][torch.from_numpy(rng.random((rows, frames - 1)) < _FRAME_DROPOUT)] = (
                ABSENT
            )
        real = targets[..., 0] != ABSENT
        batch = {
            "phonemes": _padded(ids, 8),
            "seconds": _padded([torch.tensor(r["seconds"]) for r in records], 8),
            "inputs": inputs,
            "targets": targets,
            "first": targets[..., 0],
            "order": torch.from_numpy(rng.permutation(np.flatnonzero(real))),
        }
        if self._heard:
            features, due = self._heard[validation]
            starts = rng.integers(len(due) - frames, size=(rows, 1))
            for _ in range(2):  # draw again where IRQ fills a window: it teaches little speech
                busy = due.numpy()[starts + np.arange(frames)].mean(1, keepdims=True) > 0.15
                starts = np.where(busy, rng.integers(len(due) - frames, size=(rows, 1)), starts)
            window = torch.from_numpy(starts + np.arange(frames))
            listening = torch.from_numpy(
                rng.random((rows, 1)) < 0.9
            )  # `speak` may have no microphone
            batch["heard"] = features[window] * listening[..., None]
            batch["first"] = batch["first"].masked_fill(
                due[window] & listening & real, self.model.config.irq
            )
        return batch

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        model, lm, seconds = self.model, self.model.lm, batch["seconds"]
        features, log_seconds = model.text(batch["phonemes"], padded=True)
        real = batch["phonemes"] > 0
        duration = F.mse_loss(log_seconds[real], seconds[real].log())
        text = model.frame_text(features, seconds, batch["inputs"].shape[1])
        fused = model.fusion(batch["heard"]) if "heard" in batch else None
        z, _ = lm(batch["inputs"], added=text, fused=fused)
        semantic = _cross_entropy(lm.head(z).flatten(0, 1), batch["first"].flatten())

        assert lm.depth is not None
        counts = [
            int(share * self._recipe.batch_frames)
            for share in (_FIRST_STEPS_SHARE, _ALL_STEPS_SHARE)
        ]
        order = batch["order"].repeat(-(-sum(counts) // len(batch["order"])))[: sum(counts)]
        by_step: list[list[Tensor]] = [[] for _ in range(lm.depth.steps)]
        for chosen, steps in zip(order.split(counts), (_FIRST_STEPS, lm.depth.steps), strict=True):
            tokens = batch["targets"].flatten(0, 1)[chosen]
            for k, logits in enumerate(lm.depth(z.flatten(0, 1)[chosen], tokens[:, :steps])):
                by_step[k].append(
                    _cross_entropy(logits, tokens[:, k + 1]) * len(chosen) / len(order)
                )
        acoustic = torch.stack([sum(parts) for parts in by_step])  # type: ignore[misc]
        return {
            "loss": semantic + acoustic.sum() + duration,
            "duration": duration,
            "semantic": semantic,
            "first_acoustic": acoustic[0],
        }


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, ignore_index=ABSENT)
