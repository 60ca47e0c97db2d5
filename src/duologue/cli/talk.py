"""`duologue talk`"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.models import add_model_options, load_from_options
from duologue.cli.options import (
    Commands,
    check_distinct,
    command,
)
from duologue.cli.serve import add_port, run_server
from duologue.errors import DuologueError
from duologue.serve.settings import Settings

if TYPE_CHECKING:
    from duologue.runtime.results import Frame


def add_commands(commands: Commands) -> None:
    summary = "Talk: in the browser, on the sound card, or from a recording."
    parser = command(commands, "talk", _talk, summary)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--terminal", action="store_true", help="use the sound card, not a page")
    where.add_argument("--input", type=Path, help="the user's side, in any format")
    add_port(parser)
    parser.add_argument(
        "--output", type=Path, metavar="OUT.wav",
        help="with --input: stereo (left: model, right: user); words and events go to OUT.json",
    )  # fmt: skip
    parser.add_argument("--realtime", action="store_true", help="feed the input at wall-clock pace")
    parser.add_argument("--timeline", action="store_true", help="also draw who spoke when, OUT.png")
    add_model_options(parser)


class _Printer:
    """The transcript as it happens, a line for each turn."""

    def __init__(self) -> None:
        self._speaker: str | None = None

    def show(self, frame: Frame) -> None:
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


def _talk(options: argparse.Namespace) -> int | None:
    if options.input and options.output:
        return _with_recording(options)
    if options.input or options.output or options.realtime or options.timeline:
        raise DuologueError("A conversation with a recording needs both --input and --output.")
    (_on_sound_card if options.terminal else _in_browser)(options)
    return None


def _in_browser(options: argparse.Namespace) -> None:
    import threading
    import webbrowser

    def ready(url: str) -> None:
        print(f"Talk at {url}. Ctrl-C stops it.", flush=True)
        threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()  # it may block

    run_server(options, Settings(port=options.port, seed=options.seed), ready)


def _on_sound_card(options: argparse.Namespace) -> None:
    from duologue.runtime.terminal import converse_aloud, sound_card

    card, printer = sound_card(), _Printer()
    with load_from_options(options).session(seed=options.seed, realtime=True) as call:
        print("Listening. Ctrl-C stops it.", flush=True)
        try:
            converse_aloud(call, card, printer.show)
        finally:
            printer.end_line()


def _with_recording(options: argparse.Namespace) -> int:
    import numpy as np

    from duologue.audio.io import check_wav_length, stream_audio, wav_writer
    from duologue.runtime.recording import converse

    if options.timeline:
        from duologue.runtime.timeline import draw_timeline

    output: Path = options.output
    check_distinct(output, options.input, options.voice)
    if options.input.is_file():  # damage and length are found now, and not hours into the call
        check_wav_length(output, 2 * sum(map(len, stream_audio(options.input))))
    elif options.input.is_dir() or not (options.input.exists() or str(options.input) == "-"):
        raise DuologueError(f"{options.input} is not a file.")
    printer, peaks = _Printer(), []
    with wav_writer(output, channels=2) as append:

        def write(stereo: np.ndarray) -> None:
            append(stereo)
            if options.timeline:
                peaks.append(np.abs(stereo).max(0))

        model = load_from_options(options)
        with model.session(seed=options.seed, realtime=options.realtime) as call:
            blocks = stream_audio(options.input, live=options.realtime, audible=True)
            transcript = converse(
                call, blocks, write, realtime=options.realtime, watch=printer.show
            )
        printer.end_line()
        transcript.write(output.with_suffix(".json"))
    if options.timeline:
        draw_timeline(output.with_suffix(".png"), np.array(peaks), transcript)
    return int(any(event.type == "error" for event in transcript.events))
