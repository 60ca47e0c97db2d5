"""`duologue talk`"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import (
    Commands,
    add_base,
    add_precision,
    add_seed,
    check_distinct,
    command,
)
from duologue.errors import DuologueError

if TYPE_CHECKING:
    from duologue.runtime.compact import Compact
    from duologue.runtime.moshi import Moshi
    from duologue.runtime.results import Frame


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default="compact",
        help="compact (default), moshi, personaplex, hibiki, a folder or a hub id",
    )
    parser.add_argument("--system-prompt", metavar="TEXT", help="the role that the model plays")
    parser.add_argument("--llm", help="the chat model: a hub id, folder or OpenAI-compatible URL")
    parser.add_argument(
        "--llm-name", metavar="NAME", help="which model, if that URL serves several"
    )
    parser.add_argument("--recognizer", metavar="MODEL", help="a Whisper hub id or folder")
    parser.add_argument("--voice", help="a trained voice; for PersonaPlex, a name or a recording")
    add_base(parser)
    add_precision(parser)
    add_seed(parser)


def load_from_options(options: argparse.Namespace) -> "Compact | Moshi":
    from duologue.runtime.loaders import load

    names = ("device", "bits", "llm", "llm_name", "recognizer", "voice", "base", "system_prompt")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    return load(options.model, **given)


def add_commands(commands: Commands) -> None:
    parser = command(commands, "talk", _talk, "Hold a conversation with a recording.")
    parser.add_argument("--input", type=Path, required=True, help="the user's side, in any format")
    parser.add_argument(
        "--output", type=Path, required=True, metavar="OUT.wav",
        help="stereo (left: model, right: user); words and events go to OUT.json",
    )  # fmt: skip
    parser.add_argument("--realtime", action="store_true", help="feed the input at wall-clock pace")
    parser.add_argument("--timeline", action="store_true", help="also draw who spoke when, OUT.png")
    add_model_options(parser)


class _Printer:
    """The transcript as it happens, a line for each turn."""

    def __init__(self) -> None:
        self._speaker: str | None = None

    def show(self, frame: "Frame") -> None:
        for word in frame.words:
            if word.speaker != self._speaker:
                self.end_line()
                print(f"{word.start:7.2f} {word.speaker + ':':6}", end="")
                self._speaker = word.speaker
            print("", "".join(filter(str.isprintable, word.text)), end="", flush=True)
        for event in frame.events:
            if event.type == "interrupted" and self._speaker == "model":
                print(" [interrupted]", end="")
            if event.type in ("interrupted", "reply_ended", "error"):
                self.end_line()
            if event.type == "error":
                print(f"duologue: {event.message}", file=sys.stderr)

    def end_line(self) -> None:
        if self._speaker:
            print(flush=True)
        self._speaker = None


def _talk(options: argparse.Namespace) -> int:
    import numpy as np

    from duologue.audio.io import stream_audio, wav_writer
    from duologue.runtime.recording import converse

    if options.timeline:
        from duologue.runtime.timeline import draw_timeline

    output: Path = options.output
    check_distinct(output, options.input, options.voice)
    if options.input.is_file():  # a damaged file is found now, and not minutes into the call
        for _ in stream_audio(options.input):
            pass
    elif not options.input.exists() or options.input.is_dir():
        raise DuologueError(f"{options.input} is not a file.")
    printer, peaks = _Printer(), []
    with wav_writer(output, channels=2) as append:

        def write(stereo: np.ndarray) -> None:
            append(stereo)
            if options.timeline:
                peaks.append(np.abs(stereo).max(0))

        model = load_from_options(options)
        with model.session(seed=options.seed, realtime=options.realtime) as call:
            blocks = stream_audio(options.input)
            transcript = converse(
                call, blocks, write, realtime=options.realtime, watch=printer.show
            )
        printer.end_line()
        transcript.write(output.with_suffix(".json"))
    if options.timeline:
        draw_timeline(output.with_suffix(".png"), np.array(peaks), transcript)
    return int(any(event.type == "error" for event in transcript.events))
