"""`duologue eval questions`, `reply-delay` and `scenes`"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.measure_options import add_judge, add_limit, draw
from duologue.cli.models import add_model_options, load_from_options
from duologue.cli.options import Commands, positive, suite

if TYPE_CHECKING:
    from duologue.evaluate.cascade import Cascade
    from duologue.evaluate.report import Report

_RUNTIMES = ("duologue", "transformers")


def add_suites(suites: Commands) -> None:
    questions = suite(suites, "questions", _questions, "Spoken questions: right, clear and soon?")
    add = questions.add_argument
    add("table", type=Path, help="a TSV file in LlamaQuestions' layout")
    pace = questions.add_mutually_exclusive_group()
    pace.add_argument("--offline", action="store_true", help="not in real time, and so untimed")
    pace.add_argument("--busy-cores", type=int, default=0, help="other processes to run beside it")

    delay = suite(
        suites, "reply-delay", _reply_delay, "Time to answer, beside a plain cascade's.", draw
    )
    add = delay.add_argument
    add("questions", type=Path, help="a folder of recordings, or a TSV in LlamaQuestions' layout")
    add(
        "--cascades", nargs="*", choices=_RUNTIMES, default=_RUNTIMES,
        help="what runs the cascade's Whisper and chat model (default: each in turn)",
    )  # fmt: skip

    scenes = suite(
        suites, "scenes", _scenes, "Expected answers, delay, yielding and silence.", draw
    )
    scenes.add_argument("manifest", type=Path, help="JSON Lines, one scene a line")
    add = scenes.add_mutually_exclusive_group().add_argument
    add("--realtime", action="store_true", help="feed the scenes at wall-clock pace")
    add("--minutes", type=positive, help="play them over and over in one call this long")
    add("--recorded", action="store_true", help="they are conversations: left system, right user")

    for parser in (questions, delay, scenes):
        add_model_options(parser)
        add_limit(parser)
    for parser in (questions, scenes):
        add_judge(parser)


def _questions(o: argparse.Namespace) -> Report:
    from duologue.evaluate.questions import evaluate_questions, read_questions
    from duologue.evaluate.scoring import Judge

    questions = read_questions(o.table)[: o.limit]
    model, judge = load_from_options(o), Judge(o.judge)
    return evaluate_questions(model, questions, judge, o.seed, o.busy_cores, not o.offline)


def _cascades(o: argparse.Namespace) -> Iterator[tuple[str, Cascade]]:
    import torch

    from duologue.data.teacher import Teacher
    from duologue.evaluate.cascade import Cascade, DuologueParts, TransformersParts
    from duologue.runtime import compact

    recognizer, llm = o.recognizer or compact.RECOGNIZER, o.llm or compact.CHAT_MODEL
    prompt = compact.SYSTEM_PROMPT if o.system_prompt is None else o.system_prompt
    for runtime in dict.fromkeys(o.cascades):
        parts = (
            DuologueParts(recognizer, llm, o.llm_name, o.device, o.bits)
            if runtime == "duologue"
            else TransformersParts(recognizer, llm, o.device)
        )
        piper = Teacher(threads=torch.get_num_threads())
        yield f"cascade on {runtime}", Cascade(parts.transcribe, parts.chat, piper, prompt)


def _reply_delay(o: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio
    from duologue.evaluate.questions import read_questions
    from duologue.evaluate.reply_delay import evaluate_reply_delay, live

    listed = o.questions.suffix.lower() == ".tsv"
    paths = [q.path for q in read_questions(o.questions)] if listed else find_audio(o.questions)
    systems = {o.model: live(load_from_options(o), o.seed)}
    systems.update(_cascades(o))
    return evaluate_reply_delay(systems, paths[: o.limit])


def _scenes(o: argparse.Namespace) -> Report:
    from duologue.evaluate import scenes
    from duologue.evaluate.scoring import Judge

    listed = scenes.read_scenes(o.manifest, o.recorded)[: o.limit]
    if o.recorded:
        takes = scenes.recorded(listed)
    elif o.minutes:
        takes = scenes.one_call(load_from_options(o), listed, o.seed, o.minutes)
    else:
        takes = scenes.separate_calls(load_from_options(o), listed, o.seed, o.realtime)
    return scenes.evaluate_scenes(takes, Judge(o.judge))
