"""`duologue eval recognition` and `speech`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.measure_options import add_judge, add_limit
from duologue.cli.options import Commands, add_base, add_precision, add_seed, suite

if TYPE_CHECKING:
    from duologue.evaluate.report import Report


def add_suites(suites: Commands) -> None:
    recognition = suite(suites, "recognition", _recognition, "A recogniser's word error rate.")
    recognition.add_argument(
        "recordings", type=Path, help="a folder with their texts, or JSON Lines of path and text"
    )
    add = recognition.add_mutually_exclusive_group().add_argument
    add("--model", default="openai/whisper-base", help="a Whisper, stt, a folder or a hub id")
    add("--transcripts", type=Path, metavar="FOLDER", help="score another system's NAME.txt files")
    recognition.add_argument("--language", help="for Whisper, such as en (default: it detects it)")

    speech = suite(
        suites, "speech", _speech, "The word error rate of any voice that Duologue loads."
    )
    add = speech.add_argument
    add("sentences", type=Path, help="a text file, one sentence a line")
    add("--model", default="voice", help="voice (default), tts, a folder or a hub id")
    add("--voice", help="a speaker's name, or a recording")
    add_judge(speech)
    add_seed(speech)
    for parser in (recognition, speech):
        add_limit(parser)
        add_base(parser)
        add_precision(parser)


def _recognition(o: argparse.Namespace) -> Report:
    from duologue.audio.io import read_audio
    from duologue.evaluate.wer import evaluate_wer, read_transcribed, transcripts_in
    from duologue.runtime.loaders import load_recognizer
    from duologue.runtime.results import joined

    trials = [(entry.path, entry.text) for entry in read_transcribed(o.recordings, o.limit)]
    if o.transcripts:
        given = transcripts_in(o.transcripts, [path for path, _ in trials])
        return evaluate_wer("recognition", trials, given.__getitem__)
    model = load_recognizer(o.model, language=o.language, base=o.base, device=o.device, bits=o.bits)
    return evaluate_wer("recognition", trials, lambda p: joined(model.transcribe(read_audio(p))))


def _speech(o: argparse.Namespace) -> Report:
    from duologue.evaluate.scoring import Judge
    from duologue.evaluate.voice import read_references
    from duologue.evaluate.wer import evaluate_wer
    from duologue.runtime.loaders import load_voice

    sentences = read_references(o.sentences)[: o.limit]
    voice = load_voice(o.model, voice=o.voice, base=o.base, device=o.device, bits=o.bits)
    judge = Judge(o.judge)
    return evaluate_wer("speech", sentences, lambda t: judge(voice.speak(t, seed=o.seed).audio))
