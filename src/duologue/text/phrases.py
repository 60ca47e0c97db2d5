"""Cutting a stream of text into phrases that the voice can start on at once."""

import re

from duologue.text.spelling import spell

# The voice is trained on single sentences, and is clearest on phrases of about that length.
LONG_CHARACTERS = 60
MAX_CHARACTERS = 160

_WORD = re.compile(rf"(\S{{{MAX_CHARACTERS}}}|\S+(?=\s))([^\S\n]*\n)?")


class PhraseCutter:
    """Text arrives in pieces of any size; phrases leave as lists of written words."""

    def __init__(self, *, early_start: bool = False) -> None:
        """With `early_start` the first phrase ends at the first clause mark."""
        self._unread = ""
        self._words: list[str] = []
        self._early = early_start

    def feed(self, text: str) -> list[list[str]]:
        self._unread += text
        phrases, read = [], 0
        for match in _WORD.finditer(self._unread):
            word, line_end = match.groups()
            read = match.end()
            if self._length() + len(word) > MAX_CHARACTERS:
                phrases.append(self._take())
            self._words.append(word)
            if line_end or self._ends_phrase(spell(word)[1]):
                phrases.append(self._take())
        self._unread = self._unread[read:]
        return [phrase for phrase in phrases if phrase]

    def finish(self) -> list[list[str]]:
        return [phrase for phrase in [*self.feed(" "), self._take()] if phrase]

    def _length(self) -> int:
        return sum(len(word) + 1 for word in self._words)

    def _ends_phrase(self, mark: str) -> bool:
        if not mark:
            return False
        return mark in ".!?" or self._early or self._length() >= LONG_CHARACTERS

    def _take(self) -> list[str]:
        words, self._words, self._early = self._words, [], False
        return words


def cut_phrases(text: str) -> list[list[str]]:
    cutter = PhraseCutter()
    return cutter.feed(text) + cutter.finish()
