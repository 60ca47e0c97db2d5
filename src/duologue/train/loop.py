"""The training loop. Batches depend only on the seed and the step, so a run resumes exactly."""

import dataclasses
import json
from collections import defaultdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from tqdm import tqdm

from duologue.checkpoints.own import save_checkpoint
from duologue.errors import DuologueError
from duologue.files import replacing
from duologue.train.recipe import Recipe

STATE_FILE, LOG_FILE = "state.pt", "log.jsonl"
STATE_VERSION = 1
_VALIDATION_BATCHES = 6
_MAY_CHANGE = {"steps", "save_every"}  # between a run and its continuation


class Task(Protocol):
    model: Any

    def batch(self, step: int, validation: bool) -> dict[str, Tensor]: ...

    def losses(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """`loss` is minimised; the others are only reported."""


def step_rng(recipe: Recipe, step: int, validation: bool) -> np.random.Generator:
    return np.random.default_rng([recipe.seed, step, validation])


def _optimizers(model: nn.Module, recipe: Recipe) -> list[torch.optim.Optimizer]:
    """Muon for the hidden matrices, where it needs far fewer steps; AdamW for the rest."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            hidden = parameter.ndim == 2 and min(parameter.shape) >= 16 and "embedding." not in name
            (matrices if hidden else others).append(parameter)
    rate = recipe.learning_rate
    return [
        torch.optim.Muon(matrices, rate, recipe.weight_decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, rate, betas=(0.9, 0.98), weight_decay=0, fused=True),
    ]


def read_state(folder: Path, recipe: Recipe) -> dict[str, Any] | None:
    """What a run saved last, or None for a new run. It refuses a folder that is someone else's."""
    if not (folder / STATE_FILE).exists():
        if folder.exists() and any(folder.glob("[!.]*")):
            raise DuologueError(f"{folder} is not empty and holds no run. Choose a new folder.")
        return None
    state = torch.load(folder / STATE_FILE, map_location="cpu", weights_only=True)
    if state["version"] > STATE_VERSION:
        raise DuologueError(f"{folder} was written by a later release. Upgrade Duologue.")
    now = dataclasses.asdict(recipe)
    if changed := [k for k, v in state["recipe"].items() if k not in _MAY_CHANGE and now[k] != v]:
        raise DuologueError(f"{folder} holds a run with another {changed[0]}. Choose a new folder.")
    return state


def train(task: Task, recipe: Recipe, folder: Path, device: str = "cpu") -> None:
    model = task.model.to(device)
    optimizers = _optimizers(model, recipe)
    first_step = 0
    if state := read_state(folder, recipe):
        first_step = state["step"]
        model.load_state_dict(state["model"])
        for optimizer, saved in zip(optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    def losses(step: int, validation: bool) -> dict[str, Tensor]:
        batch = {name: value.to(device) for name, value in task.batch(step, validation).items()}
        precision = torch.autocast(torch.device(device).type, torch.bfloat16, recipe.bfloat16)
        with precision, parametrize.cached():
            return task.losses(batch)

    def save(step: int, seen: dict[str, list[float]]) -> None:
        with torch.no_grad():
            for index in range(_VALIDATION_BATCHES):
                for name, value in losses(index, True).items():
                    seen[f"validation_{name}"].append(float(value))
        saved = {
            "version": STATE_VERSION,
            "recipe": dataclasses.asdict(recipe),
            "step": step,
            "model": model.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in optimizers],
        }
        with replacing(folder / STATE_FILE) as scratch:
            torch.save(saved, scratch)
        line = {"step": step} | {name: round(float(np.mean(v)), 4) for name, v in seen.items()}
        with open(folder / LOG_FILE, "a") as log:
            log.write(json.dumps(line) + "\n")
        save_checkpoint(folder, model)

    seen: dict[str, list[float]] = defaultdict(list)
    steps = range(first_step, recipe.steps)
    progress = tqdm(
        steps, folder.name, recipe.steps, initial=first_step, unit="step", mininterval=2
    )
    for step in progress:
        values = losses(step, False)
        values["loss"].backward()
        if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            raise DuologueError(f"The loss is not finite at step {step}. Lower learning_rate.")
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * recipe.rate_factor(step)
            optimizer.step()
            optimizer.zero_grad()
        for name, value in values.items():
            seen[name].append(value.item())
        progress.set_postfix(loss=f"{np.mean(seen['loss'][-20:]):.3f}", refresh=False)
        if (step + 1) % recipe.save_every == 0 or step + 1 == recipe.steps:
            save(step + 1, seen)
            seen.clear()
    if not steps:  # a run that was killed between its last two writes
        save_checkpoint(folder, model)
