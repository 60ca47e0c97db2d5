"""Word error rate, and whether an answer is right."""

from collections.abc import Sequence

import jiwer
import numpy as np
from whisper_normalizer.english import EnglishTextNormalizer

from duologue.runtime.loaders import load_recognizer
from duologue.runtime.results import joined

JUDGE = "openai/whisper-small"
normalize = EnglishTextNormalizer()


def word_error_percent(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Over all words, after Whisper's English normalisation."""
    return 100 * jiwer.wer(
        [normalize(text) for text in references], [normalize(text) for text in hypotheses]
    )


def contains_answer(reply: str, answer: str) -> bool:
    """The reference answer occurs in the reply, as whole words."""
    return f" {normalize(answer).strip()} " in f" {normalize(reply)} "


class Judge:
    def __init__(self, source: str = JUDGE) -> None:
        self._recognizer = load_recognizer(source, language="en")

    def __call__(self, audio: np.ndarray) -> str:
        return joined(self._recognizer.transcribe(audio))
