"""Conversations side by side in one model step. Rows join, pause and leave on their own."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from duologue.audio import FRAME_SECONDS
from duologue.errors import DuologueError
from duologue.runtime import rows
from duologue.runtime.generator import Generator, Made, Step
from duologue.runtime.graph import captured
from duologue.runtime.inference import inference
from duologue.runtime.sampling import RowSampling, Sampling
from duologue.streams import SAMPLE

Conditions = Mapping[str, str | Tensor | None]


@dataclass(frozen=True, kw_only=True)
class RowSettings:
    text: Sampling
    audio: Sampling
    conditions: Conditions = field(default_factory=dict)
    null_conditions: Conditions = field(default_factory=dict)  # under guidance


class Request(NamedTuple):
    """One row's part of a `Step`."""

    forced: np.ndarray | int = SAMPLE
    heard: np.ndarray | int = SAMPLE
    instead: tuple[int, int, int] = (SAMPLE, SAMPLE, SAMPLE)
    pad_bonus: float = 0.0
    hidden: np.ndarray | bool = False


class Result(NamedTuple):
    """One row's part of a `Made`."""

    frame: np.ndarray | None  # None while the delay fills
    drawn_text: int
    pauses: np.ndarray | None


class Batch:
    @inference
    def __init__(
        self,
        generator: Generator,
        size: int,
        *,
        ring_bits: int | None = None,
        pins: bool = False,
        memory_length: int = 1,
    ) -> None:
        """`pins` lets rows keep a prompt in view. `memory_length` is for cross-attention."""
        if size < 1:
            raise DuologueError(f"A batch of {size} rows is not possible; it needs 1 or more.")
        self.generator, self._memory_length = generator, memory_length
        self._device = generator.layout.initial.device
        state = generator.init_state(size, ring_bits)
        if pins:
            pinned = torch.zeros_like(state.temporal.position)
            state = state._replace(temporal=state.temporal._replace(pinned=pinned))
        self.state = state
        self._rngs: list[np.random.Generator | None] = [None] * size
        self._positions = [0] * size
        self._used: set[int] = set()
        shape = (size, len(generator.layout.streams))
        # Every input has a fixed address, so that a CUDA graph can replay the step.
        self._host: dict[str, np.ndarray] = {
            "forced": np.zeros(shape, np.int64),
            "heard": np.zeros(shape, np.int64),
            "instead": np.zeros((size, 3), np.int64),
            "pad_bonus": np.zeros(size, np.float32),
            "hidden": np.zeros(shape, bool),
            "uniform": np.zeros(shape, np.float32),
            "live": np.zeros(size, bool),
        }
        self._inputs = {
            name: torch.from_numpy(array).to(self._device) for name, array in self._host.items()
        }
        first, rest = (
            RowSampling(*torch.ones(2, size, 1, 1, device=self._device).unbind()) for _ in range(2)
        )
        unconditioned = generator.model.condition({}, memory_length)
        added, memory = rows.mapped(
            lambda t: t.repeat_interleave(size * generator.copies, 0), unconditioned
        )
        per_row: dict[str, Any] = {name: t for name, t in self._inputs.items() if name != "live"}
        self._step = Step(**per_row, first=first, rest=rest, added=added, memory=memory)
        self._replay = captured(self.advance, self._device) if self._device.type == "cuda" else None

    def advance(self, count: int | None = None) -> Made:
        """All of a step's work on the device, for every row or for the first `count`."""
        step, state, live = self._step, self.state, self._inputs["live"]
        if count is not None and count < (size := len(live)):
            step, state, live = rows.mapped(
                lambda t: t[: len(t) // size * count], (step, state, live)
            )
        made, updated = self.generator.step(step, state)
        rows.commit(state.delays, updated.delays, live)
        rows.commit(state.temporal, updated.temporal, self.generator.doubled(live))
        return made

    def _copies(self, row: int) -> slice:
        return slice(row * self.generator.copies, (row + 1) * self.generator.copies)

    @inference
    def join(self, settings: RowSettings, rng: np.random.Generator) -> int:
        if None not in self._rngs:
            raise DuologueError(f"All {len(self._rngs)} rows are taken. Close a session first.")
        row, step = self._rngs.index(None), self._step
        for held, wanted in ((step.first, settings.text), (step.rest, settings.audio)):
            assert isinstance(held, RowSampling)
            held.temperature[row], held.top_k[row] = wanted.temperature, wanted.top_k
        values = (settings.conditions, settings.null_conditions)[: self.generator.copies]
        for index, given in enumerate(values, self._copies(row).start):
            made = self.generator.model.condition(given, self._memory_length)
            for target, source in zip(
                rows.leaves((step.added, step.memory)), rows.leaves(made), strict=True
            ):
                target[index] = source[0]
        rows.reset(self.state.delays, row)
        if row in self._used:  # a new ring's pages are not even touched until they are needed
            rows.reset(self.state.temporal, self._copies(row))
        self._used.add(row)
        self._rngs[row], self._positions[row] = rng, 0
        return row

    def leave(self, row: int) -> None:
        self._rngs[row] = None

    @inference
    def pin(self, row: int, count: int) -> None:
        """Keep a new row's first positions in view for good, if the batch pins."""
        room = self.generator.model.config.temporal.context * 2 // 3
        if count > room:
            raise DuologueError(
                f"The prompt takes {count * FRAME_SECONDS:.0f} s of context, and the limit is "
                f"{room * FRAME_SECONDS:.0f} s. Shorten it."
            )
        if (pinned := self.state.temporal.pinned) is not None:
            pinned[self._copies(row)] = count

    @inference
    def prompt(self, row: int, frames: np.ndarray, embedded: Tensor | None = None) -> None:
        """Begin a row with wholly forced frames [T, S], which stay in view if the batch pins.

        `embedded` [N, width] stands in for the summed inputs of the first N positions.
        """
        generator, copies = self.generator, self._copies(row)
        layout, model = generator.layout, generator.model
        self.pin(row, len(frames))
        tokens = torch.from_numpy(frames)[None].to(self._device)
        state, added, memory = rows.mapped(
            lambda t: t[copies], (self.state.temporal, self._step.added, self._step.memory)
        )
        x = model.embed(layout.training_pair(tokens)[0])
        if embedded is not None:
            x[0, : len(embedded)] = embedded
        x = generator.doubled(x)
        model.temporal(x if added is None else x + added, state, memory=memory)
        state.position.fill_(len(frames))
        delays = layout.init_state(1)
        for frame in tokens.unbind(1):
            _, due, delays = layout.begin(frame, delays)
            _, delays = layout.end(due, delays)
        for target, source in zip(self.state.delays, delays, strict=True):
            target[row] = source[0]
        self._positions[row] = len(frames)

    @inference
    def step(self, requests: Mapping[int, Request]) -> dict[int, Result]:
        """Advance these rows by one position. The others pause."""
        self._host["live"][:] = False
        for row, request in requests.items():
            rng = self._rngs[row]
            assert rng is not None
            uniform = rng.random(self._host["uniform"].shape[1], np.float32)
            for name, value in {**request._asdict(), "uniform": uniform, "live": True}.items():
                self._host[name][row] = value
        if self._device.type != "cpu":
            for name, array in self._host.items():
                self._inputs[name].copy_(torch.from_numpy(array))
        made = self._replay() if self._replay else self.advance(max(requests, default=0) + 1)
        frames, drawn, pauses = (None if t is None else t.cpu().numpy() for t in made)
        assert frames is not None
        assert drawn is not None
        results = {}
        for row in requests:
            ready = self._positions[row] >= self.generator.layout.longest_delay
            self._positions[row] += 1
            results[row] = Result(
                frames[row] if ready else None,
                int(drawn[row]),
                None if pauses is None else pauses[row],
            )
        return results
