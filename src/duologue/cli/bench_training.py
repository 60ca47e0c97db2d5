"""`duologue bench training`"""

import argparse
from typing import TYPE_CHECKING

from duologue.cli.allocator import keep_freed_memory
from duologue.cli.options import Commands, positive, suite
from duologue.errors import DuologueError

if TYPE_CHECKING:
    from duologue.evaluate.report import Report


def add_part(benchmarks: Commands) -> None:
    summary = "A dialogue training step on the CPU, beside the moshi package's."
    add = suite(benchmarks, "training", _training, summary).add_argument
    add("--recipe", default="cpu-4", help="for the sizes of model and batch (default: cpu-4)")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="change one recipe key")
    add("--rounds", type=positive, default=5, help="(default: 5)")


def _training(options: argparse.Namespace) -> Report:
    from duologue.evaluate.report import Report
    from duologue.train.dialogue.bench import bench_training
    from duologue.train.recipe import load_recipe

    if (recipe := load_recipe(options.recipe, options.set)).task != "dialogue":
        raise DuologueError(f"{options.recipe} is not a dialogue recipe. Try cpu-4.")
    keep_freed_memory()  # as `train` does; the peer gains from it too
    return Report("training", bench_training(recipe, options.rounds))
