"""Spoken questions in real time: are they answered, rightly, clearly and soon?"""

import csv
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.activity import TICK_SECONDS, speech_ticks
from duologue.audio.io import read_audio
from duologue.errors import DuologueError
from duologue.evaluate.report import Report, Row
from duologue.evaluate.scoring import Judge, contains_answer, word_error_percent
from duologue.files import read_text
from duologue.runtime.compact import Compact
from duologue.runtime.moshi import Moshi
from duologue.runtime.recording import converse
from duologue.runtime.results import joined

_COLUMNS = ("Answer", "Wav Filename")
_AUDIBLE = 0.01  # of full scale


class Question(NamedTuple):
    path: Path
    answer: str


def read_questions(table: Path) -> list[Question]:
    """LlamaQuestions' layout: a tab-separated table, beside the recordings that it names."""
    rows = csv.DictReader(read_text(table).splitlines(), delimiter="\t", quoting=csv.QUOTE_NONE)
    questions = []
    for row in rows:
        answer, name = ((row.get(column) or "").strip() for column in _COLUMNS)
        if answer and name:
            questions.append(Question(table.parent / name, answer))
        elif any(str(value or "").strip() for value in row.values()):
            raise DuologueError(
                f"{table}, line {rows.line_num}, needs the tab-separated columns "
                f"{' and '.join(_COLUMNS)}."
            )
    if not questions:
        raise DuologueError(f"{table} lists no questions.")
    return questions


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    """Other programs, each keeping a core busy. They end with this process, however it ends."""
    spin = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def reply_delay_seconds(question: np.ndarray, reply: np.ndarray) -> float | None:
    """From the question's last sound to the reply's first, on one clock. Early is negative."""
    asked, answered = (
        np.flatnonzero(speech_ticks(question)),
        np.flatnonzero(np.abs(reply) > _AUDIBLE),
    )
    if not (len(asked) and len(answered)):
        return None
    return float(answered[0] / SAMPLE_RATE_HZ - (asked[-1] + 1) * TICK_SECONDS)


def _ask(model: Compact | Moshi, question: Question, seed: int) -> tuple[Row, np.ndarray]:
    audio = read_audio(question.path)
    frames: list[np.ndarray] = []
    with model.session(seed=seed, realtime=True) as call:
        transcript = converse(call, [audio], frames.append, realtime=True)
    reply = np.concatenate(frames)[:, 0]
    return {
        "path": question.path.name,
        "heard": joined([word for word in transcript.words if word.speaker == "user"]),
        "reply": joined([word for word in transcript.words if word.speaker == "model"]),
        "answer": question.answer,
        "delay": reply_delay_seconds(audio, reply),
        "gaps": sum(event.type == "gap" for event in transcript.events),
    }, np.trim_zeros(reply)


def evaluate_questions(
    model: Compact | Moshi, questions: Sequence[Question], judge: Judge, seed: int, busy_cores: int
) -> Report:
    with busy_processes(busy_cores):
        asked = [_ask(model, q, seed) for q in tqdm(questions, unit="question", disable=None)]
    items: list[Row] = [item | {"reply as heard": judge(audio)} for item, audio in asked]
    answered = [item for item in items if item["reply"] and item["delay"] is not None]
    row: Row = {
        "questions": len(items),
        "busy cores": busy_cores,
        "answered": len(answered),
        "right": sum(contains_answer(item["reply as heard"], item["answer"]) for item in items),
        "gaps": sum(item["gaps"] for item in items),
    }
    if answered:
        texts, heard, delays = (
            [item[k] for item in answered] for k in ("reply", "reply as heard", "delay")
        )
        row["WER %"] = word_error_percent(texts, heard)
        row["median delay s"], row["longest delay s"] = float(np.median(delays)), max(delays)
    return Report("questions", [row], items)
