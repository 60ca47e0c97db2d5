"""Options that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from duologue.errors import DuologueError

if TYPE_CHECKING:
    from duologue.evaluate.report import Report

type Commands = "argparse._SubParsersAction[argparse.ArgumentParser]"


def command(commands: Commands, name: str, run: Any, summary: str) -> argparse.ArgumentParser:
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run)
    return parser


def group(commands: Commands, name: str, summary: str) -> Commands:
    parser = commands.add_parser(name, help=summary, description=summary)
    return parser.add_subparsers(required=True, metavar="WHAT")


def _picture(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .png, .svg or .pdf")
    return Path(text)


def suite(
    commands: Commands,
    name: str,
    measure: Callable[[argparse.Namespace], Report],
    summary: str,
    draw: Callable[[Path, Report], None] | None = None,
) -> argparse.ArgumentParser:
    """A command that measures, prints a table and can save it. With `draw`, it has a --plot."""

    def run(options: argparse.Namespace) -> None:
        if options.output:
            paths = (v for k, v in vars(options).items() if k != "output" and isinstance(v, Path))
            check_distinct(options.output, *paths)
        report = measure(options)
        print(report.table())
        if options.output:
            report.write(options.output)
        if draw and options.plot:
            draw(options.plot, report)

    parser = command(commands, name, run, summary)
    parser.add_argument("--output", type=Path, metavar="OUT.json", help="also save every trial")
    if draw:
        parser.add_argument("--plot", type=_picture, metavar="OUT.png", help="also draw the result")
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="a torch device (default: cpu)")


def add_precision(parser: argparse.ArgumentParser, bits: int | None = None) -> None:
    add_device(parser)
    summary = f"of weights (default: {bits or 'chosen for the model and this machine'})"
    parser.add_argument("--bits", type=int, choices=(32, 16, 8, 4), default=bits, help=summary)


def add_base(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base", metavar="MODEL", help="what an adapter was trained on (default: moshiko)"
    )


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="for sampling (default: 0)")


def check_distinct(output: Path, *inputs: Path | str | None) -> None:
    for path in inputs:
        if path and Path(path).exists() and output.exists() and output.samefile(path):
            raise DuologueError(f"{output} is also an input. Choose another output.")
