"""`duologue eval` and `duologue bench`"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import (
    Commands,
    add_device,
    add_precision,
    add_seed,
    command,
    group,
    positive,
)
from duologue.cli.talk import add_model_options, load_from_options
from duologue.errors import DuologueError

if TYPE_CHECKING:
    import numpy as np

    from duologue.evaluate.report import Report

_BENCH_FRAMES = 375  # 30 s, three times the codec's context


def _suite(
    commands: Commands, name: str, measure: Callable[[argparse.Namespace], "Report"], summary: str
) -> argparse.ArgumentParser:
    def run(options: argparse.Namespace) -> None:
        report = measure(options)
        print(report.table())
        if options.output:
            report.write(options.output)

    parser = command(commands, name, run, summary)
    parser.add_argument("--output", type=Path, metavar="OUT.json", help="also save every trial")
    return parser


def add_commands(commands: Commands) -> None:
    suites = group(commands, "eval", "Measure quality.")
    voice = _suite(suites, "voice", _voice, "Word error rate of the voice and of its teacher.")
    voice.add_argument("--no-teacher", action="store_true", help="score the voice alone")
    barge_in = _suite(suites, "barge-in", _barge_in, "Stopping for words, and not for noise.")
    barge_in.add_argument("--words", type=Path, required=True, help="a folder of spoken words")
    barge_in.add_argument("--noises", type=Path, required=True, help="a folder of noises")
    add_seed(barge_in)
    for parser in (voice, barge_in):
        parser.add_argument("sentences", type=Path, help="a text file, one sentence a line")
        parser.add_argument("--model", default="voice", help="a trained voice's folder or hub id")
        add_precision(parser, 16)
    questions = _suite(suites, "questions", _questions, "Spoken questions, asked in real time.")
    questions.add_argument("table", type=Path, help="a TSV file in LlamaQuestions' layout")
    questions.add_argument(
        "--busy-cores", type=int, default=0, help="other processes to run beside it"
    )
    add_model_options(questions)
    for parser in (voice, questions):
        parser.add_argument(
            "--judge", default="openai/whisper-small", help="the Whisper that scores"
        )
    for parser in (voice, barge_in, questions):
        parser.add_argument("--limit", type=positive, help="use only the first so many")

    rounding = _suite(suites, "quantization", _quantization, "A chat model's loss to quantization.")
    rounding.add_argument("model", help="a Llama-family hub id or folder")
    rounding.add_argument("text", type=Path, help="a text file; its first 2,048 tokens are used")
    rounding.add_argument("packed", nargs="*", type=Path, help="folders from `duologue quantize`")

    benchmarks = group(commands, "bench", "Measure speed, beside whichever peers are installed.")
    codec = _suite(benchmarks, "codec", _codec, "Mimi: streams, whole files and agreement.")
    add_precision(codec, 16)
    moshi = _suite(benchmarks, "moshi", _moshi, "A published shape's step, on random weights.")
    moshi.add_argument("--shape", choices=("moshi", "stt-1b", "tts-1.6b"), default="moshi")
    moshi.add_argument("--cache-bits", type=int, choices=(16, 8), default=8, help="(default: 8)")
    moshi.add_argument("--rows", type=positive, nargs="+", default=[1], help="batch sizes")
    moshi.add_argument("--context", type=positive, help="frames (default: the whole window)")
    moshi.add_argument("--peers", action="store_true", help="also moshi (18 GB) and llama.cpp")
    add_precision(moshi, 4)
    parts = _suite(benchmarks, "parts", _parts, "Each part of compact.")
    add_device(parts)
    for parser in (codec, parts):
        parser.add_argument(
            "speech", type=Path, help="a recording or a folder; its first 30 s are used"
        )


def _sentences(path: Path) -> list[str]:
    from duologue.data.sentences import read_sentences

    if sentences := read_sentences(path):
        return sentences
    raise DuologueError(f"{path} holds no sentences.")


def _voice(options: argparse.Namespace) -> "Report":
    from duologue.data.teacher import Teacher
    from duologue.evaluate.scoring import Judge
    from duologue.evaluate.voice import evaluate_voice
    from duologue.runtime.voice import load_lslm_voice

    sentences = _sentences(options.sentences)[: options.limit]
    voice = load_lslm_voice(options.model, device=options.device, bits=options.bits)
    return evaluate_voice(
        voice, sentences, Judge(options.judge), None if options.no_teacher else Teacher()
    )


def _barge_in(options: argparse.Namespace) -> "Report":
    from duologue.audio.io import find_audio, read_audio
    from duologue.evaluate.barge_in import evaluate_barge_in
    from duologue.runtime.listener import Listener
    from duologue.runtime.voice import load_lslm_voice

    words = [read_audio(path) for path in find_audio(options.words)[: options.limit]]
    noises = [read_audio(path) for path in find_audio(options.noises)]
    voice = load_lslm_voice(options.model, device=options.device, bits=options.bits)
    listener = Listener(voice.model.listener)
    return evaluate_barge_in(
        voice, listener, _sentences(options.sentences), words, noises, options.seed
    )


def _questions(options: argparse.Namespace) -> "Report":
    from duologue.evaluate.questions import evaluate_questions, read_questions
    from duologue.evaluate.scoring import Judge

    questions = read_questions(options.table)[: options.limit]
    model, judge = load_from_options(options), Judge(options.judge)
    return evaluate_questions(model, questions, judge, options.seed, options.busy_cores)


def _speech(path: Path) -> "np.ndarray":
    import numpy as np

    from duologue.audio import FRAME_SAMPLES
    from duologue.audio.io import find_audio, stream_audio

    blocks, missing = [], _BENCH_FRAMES * FRAME_SAMPLES
    for block in (block for file in find_audio(path) for block in stream_audio(file)):
        blocks.append(block[:missing])
        if (missing := missing - len(block)) <= 0:
            return np.concatenate(blocks)
    raise DuologueError(f"{path} holds less than the 30 s of speech that the benchmark needs.")


def _codec(options: argparse.Namespace) -> "Report":
    from duologue.evaluate.bench_codec import bench_codec

    return bench_codec(_speech(options.speech), options.bits, options.device)


def _parts(options: argparse.Namespace) -> "Report":
    from duologue.evaluate.bench_parts import bench_parts

    return bench_parts(_speech(options.speech), options.device)


def _moshi(options: argparse.Namespace) -> "Report":
    from duologue.evaluate.bench_moshi import bench_moshi

    o = options
    return bench_moshi(o.shape, o.bits, o.cache_bits, o.rows, o.context, o.device, o.peers)


def _quantization(options: argparse.Namespace) -> "Report":
    from duologue.evaluate.quantization import evaluate_quantization

    return evaluate_quantization(options.model, options.text, options.packed)
