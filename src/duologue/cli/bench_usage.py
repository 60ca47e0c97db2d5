"""`duologue bench usage`"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import Commands, positive, suite

if TYPE_CHECKING:
    from duologue.evaluate.report import Report

_GROUPS = ("start", "long", "files", "transcripts", "training", "python", "endpoints")


def add_part(benchmarks: Commands) -> None:
    summary = "Every command, Python call and endpoint: cold and warm, small and large."
    add = suite(benchmarks, "usage", _usage, summary).add_argument
    add("speech", type=Path, help="a recording or a folder, which is repeated as needed")
    add("text", type=Path, help="a text file, likewise")
    add("--only", nargs="+", choices=_GROUPS, default=_GROUPS, help="these groups")
    add("--shrink", type=positive, default=1, metavar="N", help="large inputs N times smaller")


def commands(parser: argparse.ArgumentParser) -> Iterator[list[str]]:
    """The words of each command, at every depth."""
    yield []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                yield from ([name, *rest] for rest in commands(child))


def _usage(options: argparse.Namespace) -> Report:
    import tempfile

    from duologue.cli import build_parser
    from duologue.evaluate.report import Report
    from duologue.evaluate.usage import calls, endpoints
    from duologue.evaluate.usage import commands as processes
    from duologue.evaluate.usage.inputs import Inputs

    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(options.speech, options.text, Path(folder), options.shrink)
        groups = {
            "start": processes.start(inputs, list(commands(build_parser()))),
            "long": processes.long(inputs),
            "files": processes.files(inputs),
            "transcripts": processes.transcripts(inputs),
            "training": processes.training(inputs),
            "python": calls.calls(inputs),
            "endpoints": endpoints.endpoints(inputs),
        }
        return Report("usage", [row for name in options.only for row in groups[name]])
