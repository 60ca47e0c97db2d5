"""`duologue eval voice`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import Commands, add_precision, add_seed, positive, suite

if TYPE_CHECKING:
    from duologue.evaluate.report import Report


def add_suite(suites: Commands) -> None:
    parser = suite(suites, "voice", _voice, "WER, DNSMOS and first audio, beside the teacher's.")
    parser.add_argument(
        "sentences", type=Path, help="a text file, one sentence a line; or everyday, built in"
    )
    parser.add_argument("--model", default="voice", help="a trained voice's folder or hub id")
    parser.add_argument("--voice", help="a speaker's name, or a recording")
    parser.add_argument("--teacher", help="a Piper voice's name (default: the speaker's own)")
    parser.add_argument("--no-teacher", action="store_true", help="score the voice alone")
    parser.add_argument("--noises", type=Path, help="also speak while hearing these recordings")
    parser.add_argument("--judge", default="openai/whisper-small", help="the Whisper that scores")
    parser.add_argument("--limit", type=positive, help="use only the first so many")
    add_precision(parser, 16)
    add_seed(parser)


def _voice(o: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio, read_audio
    from duologue.data.teacher import DEFAULT_TEACHER, TEACHERS, Teacher
    from duologue.evaluate.scoring import Judge
    from duologue.evaluate.voice import EVERYDAY, evaluate_voice, read_references
    from duologue.runtime.voice import load_lslm_voice

    built_in = o.sentences == Path("everyday") and not o.sentences.is_file()
    sentences = read_references(EVERYDAY if built_in else o.sentences)[: o.limit]
    noises = [read_audio(path) for path in find_audio(o.noises)] if o.noises else []
    voice = load_lslm_voice(o.model, voice=o.voice, device=o.device, bits=o.bits)
    teacher = None if o.no_teacher else Teacher(o.teacher or TEACHERS.get(o.voice, DEFAULT_TEACHER))
    return evaluate_voice(voice, sentences, Judge(o.judge), teacher, noises, o.seed)
