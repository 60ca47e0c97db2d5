"""A phrase's phonemes, and which of them belong to each written word."""

import difflib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from duologue.text import espeak
from duologue.text.spelling import spell_all

START, END = "^", "$"  # the silences around a phrase


@dataclass(frozen=True)
class Phrase:
    words: tuple[str, ...]
    phonemes: str
    spans: tuple[tuple[int, int], ...]  # each word's [first, past-last) index in `phonemes`


def _spans(joined: str, alone: Sequence[str]) -> list[tuple[int, int]]:
    """Find words in a clause, where espeak-ng weakens some and runs others together."""
    separate = " ".join(alone)
    position = [0] * (len(separate) + 1)  # index in `separate` -> index in `joined`
    matcher = difflib.SequenceMatcher(None, separate, joined, autojunk=False)
    for _, start, end, new_start, new_end in matcher.get_opcodes():
        for i in range(start, end):
            position[i] = new_start + (i - start) * (new_end - new_start) // (end - start)
    position[-1] = len(joined)
    starts = itertools.accumulate((len(word) + 1 for word in alone), initial=0)
    return [(position[s], position[s + len(word)]) for s, word in zip(starts, alone, strict=False)]


def pronounce(words: Sequence[str]) -> Phrase | None:
    """None if there is nothing to say. Words without a sound (markup, emoji) are left out."""
    clauses: list[list[tuple[str, str]]] = [[]]
    marks = []
    for word, (said, mark) in zip(words, spell_all(words), strict=True):
        if said:
            clauses[-1].append((word, said))
        if mark and clauses[-1]:
            clauses.append([])
            marks.append(mark)
    phonemes = START
    written: list[str] = []
    spans: list[tuple[int, int]] = []
    for clause, mark in zip(clauses, [*marks, "."], strict=True):
        if joined := espeak.phonemize(" ".join(said for _, said in clause)):
            offset = len(phonemes)
            alone = [espeak.phonemize(said) for _, said in clause]
            spans += [(offset + start, offset + end) for start, end in _spans(joined, alone)]
            written += [word for word, _ in clause]
            phonemes += joined + mark + " "
    return Phrase(tuple(written), phonemes.rstrip() + END, tuple(spans)) if written else None
