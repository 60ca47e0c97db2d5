"""The `duologue` command. Each module declares its options and imports the rest only to run."""

import argparse
import atexit
import gc
import io
import logging
import signal
import sys
from collections.abc import Sequence

from duologue import __version__
from duologue.cli import bench, codec, convert, measure, prepare, serve, speech, talk, train
from duologue.errors import DuologueError

_EXTRAS = {
    "sounddevice": "terminal", "livekit": "terminal",
    "onnx": "train", "onnxruntime": "train", "scipy": "train", "tensorboard": "train",
    "jiwer": "eval", "whisper_normalizer": "eval", "matplotlib": "plot",
    "pyroomacoustics": "eval", "silero_vad": "eval",
    "speechmos": "eval", "librosa": "eval", "requests": "eval",
    "transformers": "train", "pocketsphinx": "eval", "pystoi": "eval",
}  # fmt: skip


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "duologue", description="Voice AI that listens while it speaks."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (talk, serve, speech, codec, prepare, train, convert, measure, bench):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = build_parser().parse_args(arguments)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("duologue").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub").propagate = False  # it has a handler of its own
    try:
        return options.run(options) or 0
    except DuologueError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(error.name or "")) is None:
            raise
        message = f'This needs {error.name}. In your clone, run: pip install ".[{extra}]"'
    except KeyboardInterrupt:
        return 130
    print(f"duologue: {message}", file=sys.stderr)
    return 1


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # it would list what was not collected as leaks
        gc.freeze()


def run() -> int:
    """`main`, as a whole process."""
    # Searching torch's objects for garbage, as they are imported and at exit, would take a second.
    gc.set_threshold(10_000)
    atexit.register(_skip_last_collection)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # scratch files go
    if isinstance(sys.stdout, io.TextIOWrapper):  # Windows would write a file in its code page
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    return main()
