"""`duologue eval codec`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import Commands, add_precision, positive, suite

if TYPE_CHECKING:
    from duologue.evaluate.report import Report


def add_suite(suites: Commands) -> None:
    parser = suite(suites, "codec", _codec, "Spectral distance, STOI and phonetic information.")
    parser.add_argument("speech", type=Path, help="a folder of recordings; phones need their texts")
    parser.add_argument(
        "models", nargs="*", default=["kyutai/mimi"], help="folders or hub ids (default: Mimi)"
    )
    parser.add_argument("--codebooks", type=positive, default=8, help="(default: 8)")
    parser.add_argument("--limit", type=positive, help="use so many files, evenly spread")
    add_precision(parser, 16)


def _codec(options: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio
    from duologue.evaluate.codec import evaluate_codecs
    from duologue.runtime.codec import load_codec

    o, paths = options, find_audio(options.speech)
    count = min(len(paths), o.limit or len(paths))
    codecs = {
        name: load_codec(name, codebooks=o.codebooks, device=o.device, bits=o.bits)
        for name in o.models
    }
    return evaluate_codecs(codecs, [paths[i * len(paths) // count] for i in range(count)])
