"""Options that several suites share."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import positive
from duologue.errors import DuologueError

if TYPE_CHECKING:
    from duologue.evaluate.report import Report


def add_judge(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--judge", default="openai/whisper-small", help="the Whisper that scores")


def add_limit(parser: argparse.ArgumentParser, each: str = "") -> None:
    parser.add_argument("--limit", type=positive, help=f"use only the first so many{each}")


def draw(path: Path, report: Report) -> None:
    from duologue.evaluate.plots import PLOTS

    PLOTS[report.name](path, report)


def add_lengths(parser: argparse.ArgumentParser, prompt_seconds: float, seconds: float) -> None:
    add = parser.add_argument
    add("--prompt-seconds", type=float, default=prompt_seconds, help="(default: %(default)s)")
    add("--seconds", type=float, default=seconds, help="to generate (default: %(default)s)")


def add_temperature(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--temperature", type=float, help="(default: the model's own)")


def frames_of(seconds: float) -> int:
    from duologue.audio import FRAME_SECONDS

    if not FRAME_SECONDS <= seconds <= 3600:
        raise DuologueError(f"A length of {seconds} s is not from {FRAME_SECONDS} to 3600.")
    return math.floor(seconds / FRAME_SECONDS + 1e-6)
