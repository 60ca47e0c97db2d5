"""`duologue bench`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli import bench_training, bench_usage
from duologue.cli.models import add_model_options, load_from_options
from duologue.cli.options import Commands, add_device, add_precision, positive, suite
from duologue.errors import DuologueError

if TYPE_CHECKING:
    import numpy as np

    from duologue.evaluate.report import Report

_BENCH_FRAMES = 375  # 30 s, three times the codec's context


def add_commands(commands: Commands) -> None:
    summary = "Measure speed: of a model on the example recording, or of a part beside its peers."
    bench = suite(commands, "bench", _model, summary)
    add_model_options(bench)
    bench.add_argument("--frames", type=positive, help="repeat the recording for this long")
    benchmarks = bench.add_subparsers(metavar="PART")
    bench_training.add_part(benchmarks)
    bench_usage.add_part(benchmarks)
    codec = suite(benchmarks, "codec", _codec, "Mimi: streams, whole files and agreement.")
    add_precision(codec, 16)
    moshi = suite(benchmarks, "moshi", _moshi, "A published shape's step, on random weights.")
    moshi.add_argument("--shape", choices=("moshi", "stt-1b", "tts-1.6b"), default="moshi")
    moshi.add_argument("--cache-bits", type=int, choices=(16, 8), default=8, help="(default: 8)")
    moshi.add_argument("--rows", type=positive, nargs="+", default=[1], help="batch sizes")
    moshi.add_argument("--context", type=positive, help="frames (default: the whole window)")
    moshi.add_argument("--peers", action="store_true", help="also moshi (18 GB) and llama.cpp")
    add_precision(moshi, 4)
    parts = suite(benchmarks, "parts", _parts, "Each part of compact.")
    add_device(parts)
    serve = suite(benchmarks, "serve", _serve, "Calls to a server, started here, in real time.")
    serve.add_argument("--calls", type=positive, nargs="+", help="(default: 1, 4, then more)")
    serve.add_argument("--seconds", type=positive, default=51, help="of each call (default: 51)")
    serve.add_argument("--model", default="compact", help="(default: compact)")
    add_precision(serve)
    listener = suite(benchmarks, "listener", _listener, "Its share of a core, in real time.")
    listener.add_argument("--model", default="listener", help="a trained listener")
    for parser in (codec, parts, listener):
        parser.add_argument(
            "speech", type=Path, help="a recording or a folder; its first 30 s are used"
        )


def _model(options: argparse.Namespace) -> Report:
    from duologue.evaluate.bench_model import bench_model

    settings = {key: getattr(options, key) for key in ("seed", "voice", "base", "device", "bits")}
    return bench_model(options.model, lambda: load_from_options(options), settings, options.frames)


def _serve(options: argparse.Namespace) -> Report:
    from duologue.evaluate.bench_serve import bench_serve

    arguments = ["--model", options.model, "--device", options.device]
    arguments += ["--bits", str(options.bits)] if options.bits else []
    return bench_serve(arguments, options.calls, options.seconds)


def _speech(path: Path) -> np.ndarray:
    import numpy as np

    from duologue.audio import FRAME_SAMPLES
    from duologue.audio.io import find_audio, stream_audio

    blocks, missing = [], _BENCH_FRAMES * FRAME_SAMPLES
    for block in (block for file in find_audio(path) for block in stream_audio(file)):
        blocks.append(block[:missing])
        if (missing := missing - len(block)) <= 0:
            return np.concatenate(blocks)
    raise DuologueError(f"{path} holds less than the 30 s of speech that the benchmark needs.")


def _codec(options: argparse.Namespace) -> Report:
    from duologue.evaluate.bench_codec import bench_codec

    return bench_codec(_speech(options.speech), options.bits, options.device)


def _parts(options: argparse.Namespace) -> Report:
    from duologue.evaluate.bench_parts import bench_parts

    return bench_parts(_speech(options.speech), options.device)


def _listener(options: argparse.Namespace) -> Report:
    from duologue.evaluate.bench_listener import bench_listener
    from duologue.runtime.listener import load_listener

    return bench_listener(load_listener(options.model), _speech(options.speech))


def _moshi(options: argparse.Namespace) -> Report:
    from duologue.evaluate.bench_moshi import bench_moshi

    o = options
    return bench_moshi(o.shape, o.bits, o.cache_bits, o.rows, o.context, o.device, o.peers)
