"""`duologue eval barge-in` and `duologue eval turn-ends`"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.measure_options import add_limit
from duologue.cli.options import Commands, add_precision, add_seed, suite
from duologue.errors import DuologueError

if TYPE_CHECKING:
    import numpy as np

    from duologue.evaluate.report import Report

_CONDITIONS = ("clean", "noise", "echo", "both")
_STOPPERS = ("irq", "listener", "silero", "webrtc")


def add_suites(suites: Commands) -> None:
    barge_in = suite(
        suites, "barge-in", _barge_in, "Stopping for words, and for nothing else.", _draw
    )
    add = barge_in.add_argument
    add("sentences", type=Path, help="a text file, one sentence a line")
    add("--words", type=Path, required=True, help="a folder of speech that should stop it")
    add("--noises", type=Path, required=True, help="a folder of noises")
    add(
        "--backchannels",
        type=Path,
        action="append",
        default=[],
        help="a folder of speech that should not",
    )
    add("--splice", action="store_true", help="also make backchannels from Speech Commands --words")
    add("--overlaps", type=Path, help="a folder of stereo conversation, with index.jsonl")
    add("--conditions", nargs="+", choices=_CONDITIONS, default=_CONDITIONS)
    add("--stoppers", nargs="+", choices=_STOPPERS, default=_STOPPERS)
    add("--model", default="voice", help="a trained voice's folder or hub id")
    add("--listener", metavar="MODEL", help="(default: the voice's own)")
    add_seed(barge_in)
    turn_ends = suite(suites, "turn-ends", _turn_ends, "Waiting through pauses, yet ending soon.")
    add = turn_ends.add_argument
    add("speech", type=Path, help="a folder of recordings, each one whole turn")
    add("--questions", type=Path, help="a TSV file in LlamaQuestions' layout")
    add("--no-words", action="store_true", help="leave out the rule that needs Whisper")
    add("--listener", metavar="MODEL", default="listener", help="a trained listener")
    for parser in (barge_in, turn_ends):
        add_limit(parser)
        add_precision(parser, 16)


def _recordings(folder: Path, limit: int | None) -> dict[str, np.ndarray]:
    from duologue.audio.io import find_audio, read_audio

    return {str(path): read_audio(path) for path in find_audio(folder)[:limit]}


def _spliced(paths: Sequence[Path], seed: int) -> dict[str, np.ndarray]:
    import numpy as np

    from duologue.audio.io import read_audio
    from duologue.data.backchannels import BACKCHANNELS, by_speaker, spliced

    rng, made = np.random.default_rng(seed), {}
    for speaker, files in by_speaker(paths).items():
        for take in range(2):
            words = {word: read_audio(found[take % len(found)]) for word, found in files.items()}
            for text, audio in spliced(rng, words):
                if text in BACKCHANNELS:
                    # At the speaker's own level, and after silence, so that its onset can be found.
                    peak = max(np.abs(word).max() for word in words.values())
                    made[f"{text} {speaker} {take}"] = np.pad(
                        audio * (0.7 * peak / np.abs(audio).max()), 2400
                    )
    if not made:
        raise DuologueError("--splice needs --words with names such as yes_0a7c2a8d_nohash_0.wav.")
    return made


def _barge_in(options: argparse.Namespace) -> Report:
    from duologue.audio.io import find_audio
    from duologue.data.sentences import read_sentences
    from duologue.evaluate.barge_in import evaluate_barge_in
    from duologue.runtime.listener import load_listener
    from duologue.runtime.voice import load_lslm_voice

    o = options
    if not (sentences := read_sentences(o.sentences)):
        raise DuologueError(f"{o.sentences} holds no sentences.")
    if o.plot and not {"irq", "listener"} & set(o.stoppers):
        raise DuologueError("--plot needs irq or listener among the --stoppers.")
    words, noises = _recordings(o.words, o.limit), _recordings(o.noises, None)
    groups = {f"{folder}/": _recordings(folder, o.limit) for folder in o.backchannels}
    if o.splice:
        groups["spliced"] = dict(list(_spliced(find_audio(o.words), o.seed).items())[: o.limit])
    voice = load_lslm_voice(o.model, device=o.device, bits=o.bits)
    listener = (
        load_listener(o.listener, device=o.device, bits=o.bits) if o.listener else voice.listener
    )
    return evaluate_barge_in(
        voice, listener, sentences, words, list(noises.values()), o.seed,
        backchannels=groups, overlaps=o.overlaps,
        conditions=list(dict.fromkeys(o.conditions)), stoppers=list(dict.fromkeys(o.stoppers)),
    )  # fmt: skip


def _draw(path: Path, report: Report) -> None:
    from duologue.evaluate.barge_in import plot_probabilities

    plot_probabilities(path, report)


def _turn_ends(options: argparse.Namespace) -> Report:
    from duologue.audio.io import read_audio
    from duologue.evaluate.questions import read_questions
    from duologue.evaluate.turn_ends import evaluate_turn_ends
    from duologue.runtime.compact import RECOGNIZER
    from duologue.runtime.listener import load_listener
    from duologue.runtime.loaders import load_recognizer

    o = options
    speech = list(_recordings(o.speech, o.limit).values())
    questions = read_questions(o.questions)[: o.limit] if o.questions else []
    listener = load_listener(o.listener, device=o.device, bits=o.bits)
    recognizer = None if o.no_words else load_recognizer(RECOGNIZER, device=o.device)
    return evaluate_turn_ends(listener, recognizer, speech, [read_audio(q.path) for q in questions])
