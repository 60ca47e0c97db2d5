"""`duologue speak` and `duologue transcribe`"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from duologue.cli.options import Commands, add_precision, add_seed, check_distinct, command


def add_commands(commands: Commands) -> None:
    speak = command(commands, "speak", _speak, "Say a text, and stop if someone interrupts.")
    speak.add_argument("text", help="English text, or - to read it from standard input")
    speak.add_argument("--output", type=Path, required=True, metavar="OUT.wav")
    speak.add_argument("--listen", type=Path, metavar="MIC", help="what it hears while it speaks")
    speak.add_argument("--model", default="voice", help="a trained voice's folder or hub id")
    speak.add_argument("--speed", type=float, default=1.0, help="from 0.5 to 2 (default: 1)")
    add_precision(speak, 16)
    add_seed(speak)

    transcribe = command(commands, "transcribe", _transcribe, "Write down what recordings say.")
    transcribe.add_argument("files", nargs="+", type=Path, metavar="FILE", help="files or folders")
    transcribe.add_argument(
        "--model", default="openai/whisper-base", help="a Whisper hub id or folder"
    )
    transcribe.add_argument("--language", help="a code such as en (default: detect it)")
    transcribe.add_argument(
        "--json", action="store_true", help="a line of JSON a file, with word times"
    )
    add_precision(transcribe, 8)


def _speak(options: argparse.Namespace) -> None:
    from duologue.audio.io import read_audio, wav_writer
    from duologue.files import decode_text
    from duologue.runtime.results import joined
    from duologue.runtime.voice import load_voice

    check_distinct(options.output, options.listen)
    text = (
        decode_text(sys.stdin.buffer.read(), "The input") if options.text == "-" else options.text
    )
    mic = read_audio(options.listen) if options.listen else None
    with wav_writer(options.output) as append:
        voice = load_voice(options.model, device=options.device, bits=options.bits)
        speech = voice.speak(text, mic, seed=options.seed, speed=options.speed)
        append(speech.audio)
    if speech.interrupted_at is not None:
        print(f"Interrupted at {speech.interrupted_at:.2f} s, after: {joined(speech.words)}")


def _transcribe(options: argparse.Namespace) -> int:
    from duologue.audio.io import find_audio, stream_audio
    from duologue.cli.batch import Counted, each_file
    from duologue.runtime.recognizer import load_recognizer
    from duologue.runtime.results import joined

    paths = [path for given in options.files for path in find_audio(given)]
    recognizer = load_recognizer(
        options.model, language=options.language, device=options.device, bits=options.bits
    )

    def transcribe(path: Path, counted: Counted) -> str:
        words = list(recognizer.transcribe_stream(counted(stream_audio(path))))
        if options.json:
            timed = [dataclasses.asdict(word) for word in words]
            return json.dumps(
                {"path": str(path), "text": joined(words), "words": timed}, ensure_ascii=False
            )
        return joined(words) if len(paths) == 1 else f"{path}\t{joined(words)}"

    return each_file(paths, transcribe)
