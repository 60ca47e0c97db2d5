"""The options that choose a dialogue model."""

import argparse
from typing import TYPE_CHECKING

from duologue.cli.options import add_base, add_precision, add_seed

if TYPE_CHECKING:
    from duologue.runtime.compact import Compact
    from duologue.runtime.moshi import Moshi


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="compact",
        help="compact (default), nano, moshi, personaplex, hibiki, a folder or a hub id",
    )
    parser.add_argument("--system-prompt", metavar="TEXT", help="the role that the model plays")
    parser.add_argument("--llm", help="the chat model: a hub id, folder or OpenAI-compatible URL")
    parser.add_argument(
        "--llm-name", metavar="NAME", help="which model, if that URL serves several"
    )
    parser.add_argument("--recognizer", metavar="MODEL", help="a Whisper hub id or folder")
    parser.add_argument("--voice", help="a voice's name, a recording, or a voice that you trained")
    add_base(parser)
    add_precision(parser)
    add_seed(parser)


def load_from_options(options: argparse.Namespace) -> Compact | Moshi:
    from duologue.runtime.loaders import load

    names = ("device", "bits", "llm", "llm_name", "recognizer", "voice", "base", "system_prompt")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    return load(options.model, **given)
