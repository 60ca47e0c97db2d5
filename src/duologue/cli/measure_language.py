"""`duologue eval pairs`, `continuations`, `choices` and `artifacts`"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli import measure_options as shared
from duologue.cli.options import Commands, add_base, add_device, add_precision, add_seed, suite
from duologue.errors import DuologueError

if TYPE_CHECKING:
    import numpy as np

    from duologue.evaluate.choices import Choice
    from duologue.evaluate.report import Report

_MODEL = "nano, moshi, a folder or a hub id"


def add_suites(suites: Commands) -> None:
    pairs = suite(suites, "pairs", _pairs, "Does a model find the good recording the likelier?")
    pairs.add_argument("manifest", type=Path, help="JSON Lines of good, bad and, if you like, kind")
    pairs.add_argument("model", help=_MODEL)

    goes_on = suite(suites, "continuations", _continuations, "Length and likelihood of speech.")
    add = goes_on.add_argument
    add("recordings", type=Path, help="a folder of prompts; with no model, of continuations")
    add("models", nargs="*", help=_MODEL)
    add("--reader", default="HuggingFaceTB/SmolLM2-360M", help="the text model that scores")
    shared.add_lengths(goes_on, prompt_seconds=3, seconds=30)
    shared.add_judge(goes_on)

    choices = suite(suites, "choices", _choices, "Multiple-choice accuracy of a model's text.")
    choices.add_argument("choices", type=Path, help="a CSV file in MMLU's format, or a folder")
    choices.add_argument("model", help=f"{_MODEL}; or a Llama-family model")
    shared.add_limit(choices, " of each subject")

    artifacts = suite(
        suites, "artifacts", _artifacts, "Degenerate speech at each precision.", shared.draw
    )
    add = artifacts.add_argument
    add("prompts", type=Path, help="a folder of speech, each file 5.12 s or longer")
    add("models", nargs="+", help=_MODEL)
    add("--bits", type=int, nargs="+", choices=(32, 16, 8, 4, 3, 2), default=(16, 8, 4, 2))
    add("--seconds", type=float, default=81.92, help="to generate (default: %(default)s)")
    add("--choices", type=Path, help="also score these questions, in MMLU's format")
    add_device(artifacts)

    for parser in (pairs, goes_on, choices):
        add_precision(parser)
    for parser in (choices, artifacts):
        parser.add_argument("--examples", type=Path, help="solved questions, as in MMLU's dev")
    for parser in (goes_on, artifacts):
        shared.add_temperature(parser)
        add_seed(parser)
    for parser in (pairs, goes_on, artifacts):
        parser.add_argument("--mono", action="store_true", help="it was trained without a user")
        shared.add_limit(parser)
    for parser in (pairs, goes_on, choices, artifacts):
        add_base(parser)


def _pairs(o: argparse.Namespace) -> Report:
    from duologue.evaluate.pairs import evaluate_pairs, read_pairs
    from duologue.runtime.lm import load_lm

    pairs = read_pairs(o.manifest)[: o.limit]
    return evaluate_pairs(
        load_lm(o.model, device=o.device, bits=o.bits, base=o.base), pairs, o.mono
    )


def _continuations(o: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio, read_audio
    from duologue.evaluate.continuations import evaluate_continuations, spoken_continuations
    from duologue.evaluate.generation import Continuing
    from duologue.evaluate.scoring import Judge
    from duologue.evaluate.text_model import load_text_model
    from duologue.runtime.lm import load_lm

    paths, prompt_frames = find_audio(o.recordings)[: o.limit], shared.frames_of(o.prompt_seconds)
    how = Continuing(shared.frames_of(o.seconds), o.seed, o.temperature, o.mono)

    def spoken(source: str) -> Iterator[np.ndarray]:
        lm = load_lm(source, device=o.device, bits=o.bits, base=o.base)
        yield from spoken_continuations(lm, paths, prompt_frames, how)

    speakers = {name: spoken(name) for name in o.models} or {"recorded": map(read_audio, paths)}
    return evaluate_continuations(speakers, Judge(o.judge), load_text_model(o.reader, o.device))


def _questions(o: argparse.Namespace) -> list[dict[str, list[Choice]]]:
    """The questions and the examples, by subject."""
    from duologue.evaluate.choices import read_choices

    asked, solved = (read_choices(path) if path else {} for path in (o.choices, o.examples))
    if solved and (missing := asked.keys() - solved.keys()):
        raise DuologueError(f"{o.examples} has no file for the subject {min(missing)!r}.")
    return [asked, solved]


def _choices(o: argparse.Namespace) -> Report:
    from duologue.evaluate.choices import evaluate_choices
    from duologue.evaluate.text_model import load_text_model

    asked, solved = _questions(o)
    asked = {subject: own[: o.limit] for subject, own in asked.items()}
    return evaluate_choices(load_text_model(o.model, o.device, o.bits, o.base), asked, solved)


def _artifacts(o: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio
    from duologue.evaluate.artifacts import at_precisions, evaluate_artifacts
    from duologue.evaluate.generation import Continuing

    paths, (asked, solved) = find_audio(o.prompts)[: o.limit], _questions(o)
    how = Continuing(shared.frames_of(o.seconds), o.seed, o.temperature, o.mono)
    models = at_precisions(o.models, list(dict.fromkeys(o.bits)), o.device, o.base)
    return evaluate_artifacts(models, paths, how, asked, solved)
