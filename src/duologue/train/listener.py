"""Teaching the listener from mixed scenes."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from duologue.checkpoints.own import load_listener_model
from duologue.data.clips import load_clips
from duologue.data.scenes import IGNORED, make_scenes
from duologue.models.listener import Listener
from duologue.train.loop import step_rng
from duologue.train.recipe import Recipe

SCENE_FRAMES = 80


class ListenerTask:
    def __init__(self, recipe: Recipe, corpus: Path, start_from: str | None) -> None:
        self._recipe, self._clips = recipe, load_clips(corpus)
        torch.manual_seed(recipe.seed)
        self.model = (
            load_listener_model(start_from, bits=None) if start_from else Listener(recipe.listener)
        )

    def batch(self, step: int, validation: bool) -> dict[str, Tensor]:
        recipe = self._recipe
        count = max(1, recipe.batch_frames // SCENE_FRAMES) * (4 if validation else 1)
        rng, clips = step_rng(recipe, step, validation), self._clips[validation]
        audio, labels = make_scenes(rng, clips, count, SCENE_FRAMES, recipe.interrupt_delay_seconds)
        return {"audio": torch.from_numpy(audio), "labels": torch.from_numpy(labels)}

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        audio, labels = batch["audio"], batch["labels"]
        features, _ = self.model(audio, self.model.init_state(len(audio), streaming=False))
        logits, known = self.model.head(features).float(), labels != IGNORED
        errors = F.binary_cross_entropy_with_logits(logits, labels.float(), known, reduction="none")
        speaking, interrupting, finished = errors.sum((0, 1)) / known.sum((0, 1)).clamp(min=1)
        parts = {"speaking": speaking, "interrupting": interrupting, "finished": finished}
        return {"loss": speaking + interrupting + finished / 2, **parts}
