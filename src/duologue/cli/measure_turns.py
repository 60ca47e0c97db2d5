"""`duologue eval turn-taking`, `self-dialogue` and `full-duplex-bench`"""

import argparse
import functools
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli import measure_options as shared
from duologue.cli.models import add_model_options, load_from_options
from duologue.cli.options import Commands, suite
from duologue.errors import DuologueError

if TYPE_CHECKING:
    import numpy as np

    from duologue.evaluate.report import Report


def add_suites(suites: Commands) -> None:
    turns = suite(
        suites, "turn-taking", _turn_taking, "Pauses, gaps and overlaps in recordings.", shared.draw
    )
    turns.add_argument("recordings", type=Path, help="a two-channel file, or a folder of them")

    itself = suite(
        suites,
        "self-dialogue",
        _self_dialogue,
        "The same, as a model talks to itself.",
        shared.draw,
    )
    itself.add_argument("prompts", type=Path, help="a recording to begin with, or a folder of them")
    itself.add_argument("--save", type=Path, metavar="FOLDER", help="keep the dialogues, as WAV")
    shared.add_lengths(itself, prompt_seconds=10, seconds=60)
    shared.add_temperature(itself)
    add_model_options(itself)
    for parser in (turns, itself):
        shared.add_limit(parser)

    bench = suite(suites, "full-duplex-bench", _fdb, "Full-Duplex-Bench v1 and v1.5.")
    add = bench.add_argument
    add("folder", type=Path, help="one subset, or a folder of subsets")
    add("--run", dest="into", type=Path, metavar="NEW", help="let --model answer, in a new folder")
    add("--realtime", action="store_true", help="feed the inputs at wall-clock pace")
    add("--distribution", type=Path, metavar="FILE", help="icc_gt_distribution.json, for the JSD")
    add_model_options(bench)
    shared.add_judge(bench)
    shared.add_limit(bench, " of each subset")


def _turn_taking(o: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio
    from duologue.evaluate.turn_taking import evaluate_turn_taking, read_dialogue

    dialogues = ((str(path), read_dialogue(path)) for path in find_audio(o.recordings)[: o.limit])
    return evaluate_turn_taking(dialogues)


def _self_dialogue(o: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio, write_audio
    from duologue.evaluate.generation import Continuing, self_dialogues
    from duologue.evaluate.turn_taking import evaluate_turn_taking
    from duologue.files import replacing_folder

    paths, prompt_frames = find_audio(o.prompts)[: o.limit], shared.frames_of(o.prompt_seconds)
    how = Continuing(shared.frames_of(o.seconds), o.seed, o.temperature)

    def dialogues(folder: Path | None) -> Iterator[tuple[str, np.ndarray]]:
        made = self_dialogues(load_from_options(o), paths, prompt_frames, how)
        for number, (path, audio) in enumerate(zip(paths, made, strict=True), 1):
            if folder:
                write_audio(folder / f"{number}-{path.stem}.wav", audio.T)
            yield str(path), audio

    with replacing_folder(o.save) if o.save else nullcontext() as folder:
        return evaluate_turn_taking(dialogues(folder))


def _fdb(o: argparse.Namespace) -> Report:
    from duologue.evaluate.fdb import evaluate_fdb
    from duologue.evaluate.fdb_files import find_samples, read_distributions, record
    from duologue.runtime.loaders import load_recognizer

    if not o.into and (o.model != "compact" or o.realtime):
        raise DuologueError("A model needs --run NEW, a folder for its answers.")
    samples = find_samples(o.folder, o.limit)
    human = read_distributions(o.distribution, samples) if o.distribution else {}
    if o.into:
        record(load_from_options(o), samples, o.into, o.seed, o.realtime)
        samples = find_samples(o.into)
    judge = functools.cache(lambda: load_recognizer(o.judge, language="en"))  # only if needed
    return evaluate_fdb(samples, lambda audio: judge().transcribe(audio), human)
