"""Real voices, noises and phrasings from the source folders, each in one of three splits."""

import csv
import functools
import itertools
import json
import re
import tomllib
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pocketsphinx
import soxr

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.io import find_audio, read_audio, write_audio
from duologue.audio.samples import to_int16
from duologue.errors import DuologueError
from duologue.files import read_text

Phrasings = dict[str, list[str]]  # by intent
NAMES = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
DIGITS = {name: digit for digit, name in enumerate(NAMES)} | {"oh": 0}
_ALIGNER_RATE_HZ, _TICK_SAMPLES = 16_000, SAMPLE_RATE_HZ // 100
_LONGEST_SENTENCE_WORDS = 9


def split_of(speaker: str) -> str:
    bucket = zlib.crc32(speaker.encode()) % 20
    return "test" if bucket < 3 else "validation" if bucket < 4 else "train"


class Said(NamedTuple):
    path: Path
    text: str


class Run(NamedTuple):
    """Digits in a row within one recording."""

    path: Path
    words: tuple[str, ...]
    spans: tuple[tuple[int, int], ...]  # in hundredths of a second

    def part(self, first: int, end: int) -> Run:
        return Run(self.path, self.words[first:end], self.spans[first:end])

    @property
    def seconds(self) -> float:
        return (self.spans[-1][1] - self.spans[0][0]) * _TICK_SAMPLES / SAMPLE_RATE_HZ

    def cut(self, folder: Path) -> Said:
        start, end = self.spans[0][0], self.spans[-1][1]
        path = folder / f"{self.path.stem}-{self.words[0]}-{start}-{end}.wav"
        if not path.exists():
            write_audio(path, read_audio(self.path)[start * _TICK_SAMPLES : end * _TICK_SAMPLES])
        return Said(path, " ".join(self.words))


class Person:
    """Someone who says digits. PocketSphinx finds them when they are first wanted."""

    def __init__(self, corpus: str, split: str, said: list[Said]) -> None:
        self.corpus, self.split, self._said = corpus, split, said

    @functools.cached_property
    def runs(self) -> list[Run]:
        decoder, runs = pocketsphinx.Decoder(lm=None, bestpath=False, loglevel="FATAL"), []
        for path, text in self._said:
            samples = to_int16(soxr.resample(read_audio(path), SAMPLE_RATE_HZ, _ALIGNER_RATE_HZ))
            try:
                decoder.set_align_text(text)
            except RuntimeError:  # a word that its dictionary lacks
                continue
            decoder.start_utt()
            decoder.process_raw(samples.tobytes(), full_utt=True)
            decoder.end_utt()
            found = [
                (s.word.split("(")[0], (s.start_frame, s.end_frame + 1))
                for s in decoder.seg() or ()
                if s.word[0].isalpha()
            ]
            if [word for word, _ in found] == text.split():
                for are_digits, group in itertools.groupby(found, lambda item: item[0] in DIGITS):
                    runs += [Run(path, *zip(*group, strict=True))] if are_digits else []
        return runs


def _found(folder: Path, pattern: str) -> list[Path]:
    if paths := sorted(folder.rglob(pattern)):
        return paths
    raise DuologueError(f"{folder} holds no {pattern}.")


def _an4(folder: Path) -> Iterator[tuple[str, Said]]:
    audio = {path.stem: path for path in find_audio(folder)}
    for listing in _found(folder, "an4_t*.transcription"):
        for text, name in re.findall(
            r"^(?:<s>)?([A-Z ]+)(?:</s> )?\((.+)\)", read_text(listing), re.M
        ):
            yield name.split("-")[1], Said(audio[name], text.strip().lower())


def _speechocean(folder: Path) -> Iterator[tuple[str, Said]]:
    audio = {path.stem: path for path in find_audio(folder)}
    for listing in _found(folder, "text"):
        for name, text in (line.split(maxsplit=1) for line in read_text(listing).splitlines()):
            if name in audio:
                yield audio[name].parent.name, Said(audio[name], text.lower())


def _commands(folder: Path) -> Iterator[tuple[str, Said]]:
    """Speakers whose ids start with 0 or 1 are kept for other evaluations."""
    for path in find_audio(folder):
        if match := re.fullmatch(r"(?:([a-z]+)_)?([2-9a-f][0-9a-f]{7})_nohash_\d+", path.stem):
            yield match[2], Said(path, match[1] or path.parent.name)


def _letters(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _without(phrasings: Phrasings, others: Phrasings) -> Phrasings:
    taken = {_letters(text) for texts in others.values() for text in texts}
    return {k: [t for t in texts if _letters(t) not in taken] for k, texts in phrasings.items()}


def _phrasings(path: Path) -> tuple[dict[str, Phrasings], Phrasings]:
    """CLINC150's by split, and our own for training. None is in two splits or holds a number."""
    document, seen, splits = json.loads(read_text(path)), set(), dict[str, Phrasings]()
    for split, key in (("train", "train"), ("validation", "val"), ("test", "test")):
        splits[split] = defaultdict(list)
        for text, intent in document[key]:
            if (letters := _letters(text)) not in seen and re.fullmatch(r"[a-z ',.?!]+", text):
                splits[split][intent].append(text)
            seen.add(letters)
    ours = tomllib.loads(read_text(Path(__file__).with_name("everyday.toml")))
    ours = _without(ours, splits["test"])
    return splits | {"validation": _without(splits["validation"], ours)}, ours


class Sources:
    def __init__(self, root: Path) -> None:
        self.phrasings, self.everyday = _phrasings(root / "clinc150.json")
        self.words: dict[tuple[str, str], list[Said]] = defaultdict(list)  # by split and word
        for speaker, said in _commands(root / "speech-commands"):
            self.words[split_of(speaker), said.text].append(said)

        people, read_aloud = defaultdict(list), []
        for speaker, said in _an4(root / "an4"):
            if DIGITS.keys() & said.text.split():
                people["an4", split_of(speaker), speaker].append(said)
        for speaker, said in _speechocean(root / "speechocean762"):
            if DIGITS.keys() >= set(said.text.split()):
                people["speechocean762", split_of(speaker), speaker].append(said)
            elif split_of(speaker) == "train":
                read_aloud.append(said)
        # Each of these speakers says a digit or two, so strings join several of them.
        for (split, word), clips in self.words.items():
            for index, said in enumerate(clips if word in DIGITS else ()):
                people["speech-commands", split, str(index // 2)].append(said)
        self.people = [Person(corpus, split, said) for (corpus, split, _), said in people.items()]

        # Common Voice names no speakers, so it is only trained on.
        listing = _found(root / "common-voice", "cv-valid-dev.csv")[0]
        rows = csv.DictReader(read_text(listing).splitlines())
        read_aloud += (Said(listing.parent / row["filename"], row["text"]) for row in rows)
        self.sentences = [
            said
            for said in read_aloud
            if len(said.text.split()) <= _LONGEST_SENTENCE_WORDS and said.path.is_file()
        ]

        self.noises: dict[str, list[Path]] = defaultdict(list)
        for path in find_audio(root / "esc10"):
            if path.stem not in ("1-40730-A", "2-96460-A"):  # not CC BY
                self.noises[split_of(path.stem.split("-")[1])].append(path)
