"""`duologue eval`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli import (
    measure_codec,
    measure_dialogue,
    measure_language,
    measure_listening,
    measure_turns,
    measure_voice,
    measure_words,
)
from duologue.cli.options import Commands, group, suite

if TYPE_CHECKING:
    from duologue.evaluate.report import Report


def add_commands(commands: Commands) -> None:
    suites = group(commands, "eval", "Measure quality.")
    measure_codec.add_suite(suites)
    measure_voice.add_suite(suites)
    measure_listening.add_suites(suites)
    for module in (measure_dialogue, measure_turns, measure_words, measure_language):
        module.add_suites(suites)

    rounding = suite(suites, "quantization", _quantization, "A chat model's loss to quantization.")
    rounding.add_argument("model", help="a Llama-family hub id or folder")
    rounding.add_argument("text", type=Path, help="a text file; its first 2,048 tokens are used")
    rounding.add_argument("packed", nargs="*", type=Path, help="folders from `duologue quantize`")


def _quantization(options: argparse.Namespace) -> Report:
    from duologue.evaluate.quantization import evaluate_quantization

    return evaluate_quantization(options.model, options.text, options.packed)
