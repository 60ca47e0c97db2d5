"""Many sessions through each model in one step.

A session's frame is a generator. It yields `Work` wherever it needs a model, and is sent its own
part of the result. Sessions that ask for the same work get it done in one batch.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from duologue.runtime.rows import leaves, mapped


class Work(NamedTuple):
    run: Callable[[list[Any]], Sequence[Any]]  # every session's item -> a result for each
    item: Any


type Steps[Result] = Generator[Work, Any, Result]


def run_together[Result](sessions: Sequence[Steps[Result]]) -> list[Result | Exception]:
    """A session that fails gives its exception, and the others go on."""
    results: dict[int, Result | Exception] = {}
    waiting: dict[int, Work] = {}

    def resume(index: int, value: Any = None, error: Exception | None = None) -> None:
        try:
            steps = sessions[index]
            waiting[index] = steps.throw(error) if error else steps.send(value)
        except StopIteration as stop:
            results[index] = stop.value
        except Exception as failure:
            results[index] = failure

    for index in range(len(sessions)):
        resume(index)
    while waiting:
        run = next(iter(waiting.values())).run
        indices = sorted(index for index, work in waiting.items() if work.run == run)
        try:
            values, error = run([waiting.pop(index).item for index in indices]), None
        except Exception as failure:
            values, error = [None] * len(indices), failure
        for index, value in zip(indices, values, strict=True):
            resume(index, value, error)
    return [results[index] for index in range(len(sessions))]


def run_alone[Result](steps: Steps[Result]) -> Result:
    (result,) = run_together([steps])
    if isinstance(result, Exception):
        raise result
    return result


@dataclass(eq=False)
class _Group:
    state: Any
    size: int


class Row:
    """One session's state in one model. It lies in the batch that it last ran in."""

    def __init__(self, state: Any) -> None:
        self.group, self.index = _Group(state, 1), 0

    def own(self) -> list[torch.Tensor]:
        return [tensor[self.index : self.index + 1] for tensor in leaves(self.group.state)]


def advance[Result](
    model: Callable[[Any, Any], tuple[Result, Any]], x: Any, rows: Sequence[Row]
) -> Result:
    """`model(x, state)` on these rows. State is copied only when the company changes."""
    group = rows[0].group
    if [(row.group, row.index) for row in rows] != [(group, i) for i in range(group.size)]:
        joined = map(torch.cat, zip(*(row.own() for row in rows), strict=True))
        group = _Group(mapped(lambda _: next(joined), group.state), len(rows))
        for index, row in enumerate(rows):
            row.group, row.index = group, index
    result, group.state = model(x, group.state)
    return result
