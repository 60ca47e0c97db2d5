"""What comes with a recording: timed words, a plain text, or a diarizer's turns."""

import difflib
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from duologue import stored
from duologue.checkpoints.hub import read_json
from duologue.errors import DuologueError
from duologue.files import read_text

MAIN, OTHER = "SPEAKER_MAIN", "SPEAKER_OTHER"
_MAIN_LABELS = (MAIN, "model")  # moshi-finetune's, and that of `duologue talk`
_LATE_SECONDS = 0.5  # recognizers let a last word run a little past the end
_SHAPES = {"alignments": "[word, [start, end], speaker]", "words": "{text, start, end, speaker}"}


class TimedWord(NamedTuple):
    text: str
    start: float
    end: float
    main: bool = True  # said by the speaker whom the model learns to be


class Turn(NamedTuple):
    start: float
    end: float
    speaker: str


def spread(text: str, start: float, end: float, main: bool = True) -> list[TimedWord]:
    """A phrase's words, each with a share of the time by its length."""
    words = text.split()
    edges = np.cumsum([0, *map(len, words)])
    edges = (start + (end - start) * edges / max(1, edges[-1])).tolist()
    return [TimedWord(word, edges[i], edges[i + 1], main) for i, word in enumerate(words)]


def _line_of(path: Path, key: str, index: int) -> int:
    """The line on which an entry of the list `key` begins."""
    text, decoder = read_text(path), json.JSONDecoder()
    opening, between = re.search(rf'"{key}"\s*:\s*\[\s*', text), re.compile(r"\s*,\s*")
    position = opening.end() if opening else 0
    for _ in range(index if opening else 0):
        comma = between.match(text, decoder.raw_decode(text, position)[1])
        position = comma.end() if comma else position
    return text.count("\n", 0, position) + 1


def _entry(entry: Any, key: str) -> tuple[str, float, float, str] | None:
    match key, entry:
        case (
            ("alignments", [str(text), [int() | float() as start, int() | float() as end], who])
            | ("words", {"text": str(text), "start": int() | float() as start,
                         "end": int() | float() as end, "speaker": who})
        ):  # fmt: skip
            return text, start, end, str(who)
    return None


def read_transcript(path: Path, seconds: float | None, two_channels: bool) -> list[TimedWord]:
    """moshi-finetune's JSON, or what `transcribe` and `talk` write. `seconds` is the audio's."""
    document = read_json(path)
    keys = [k for k in _SHAPES if isinstance(document, dict) and isinstance(document.get(k), list)]
    if not keys:
        raise DuologueError(f"{path} has no list `alignments` of {_SHAPES['alignments']}.")
    if keys == ["words"] and isinstance(version := document.get("version"), int):
        stored.check_version(path, "transcript", version)
    key, words = keys[0], list[TimedWord]()
    latest: dict[str, float] = {}
    for index, entry in enumerate(document[key]):
        if not (parts := _entry(entry, key)):
            problem = f"entry {index + 1} is not {_SHAPES[key]}"
        else:
            text, start, end, speaker = parts
            problem = f"entry {index + 1}, {text!r} from {start} to {end} s, "
            if not 0 <= start <= end < math.inf:
                problem += "must have 0 <= start <= end"
            elif seconds is not None and (start > seconds or end > seconds + _LATE_SECONDS):
                problem += f"lies past the recording's end at {seconds:.2f} s"
            elif start < latest.get(speaker, 0):
                problem += f"starts before the word before it, at {latest[speaker]} s"
            else:
                latest[speaker] = start
                words += spread(text, start, end, speaker in _MAIN_LABELS or not two_channels)
                continue
        raise DuologueError(f"{path}, line {_line_of(path, key, index)}: {problem}.")
    # Only the user speaks in some calls, but other labels do not tell which side is which.
    labelled = latest.keys() <= {OTHER, "user"} and "path" not in document
    if words and not labelled and not any(word.main for word in words):
        raise DuologueError(
            f"{path} has the speakers {', '.join(latest)}. Call the left channel's {MAIN}."
        )
    return sorted(words, key=lambda word: word.start)


def transcript_json(words: Sequence[TimedWord]) -> str:
    """moshi-finetune's format, one word a line."""
    entries = (
        [word.text, [round(word.start, 3), round(word.end, 3)], MAIN if word.main else OTHER]
        for word in words
    )
    lines = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
    return f'{{"alignments": [\n{lines}\n]}}\n'


def timed_like(
    text: str, heard: Sequence[TimedWord], seconds: float
) -> tuple[list[TimedWord], float]:
    """A text's words at the times of a recognizer's, and the share that it heard as written."""
    given = text.split()
    ours, theirs = (
        [re.sub(r"\W", "", unicodedata.normalize("NFC", word)).casefold() for word in side]
        for side in (given, [word.text for word in heard])
    )
    words: list[TimedWord] = []
    matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
    for _, first, end, heard_first, heard_end in matcher.get_opcodes():
        found = heard[heard_first:heard_end]
        if len(found) == end - first:
            words += (w._replace(text=t) for t, w in zip(given[first:end], found, strict=True))
        elif found:
            words += spread(" ".join(given[first:end]), found[0].start, found[-1].end)
        else:
            until = heard[heard_first].start if heard_first < len(heard) else seconds
            since = min(until, words[-1].end if words else 0)
            words += spread(" ".join(given[first:end]), since, until)
    matches = sum(block.size for block in matcher.get_matching_blocks())
    return words, matches / len(given) if given else float(not heard)


def read_rttm(path: Path) -> dict[str, list[Turn]]:
    """The turns of each recording that the file names."""
    turns = defaultdict(list)
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if (fields := line.split())[:1] != ["SPEAKER"]:
            continue
        try:
            start, seconds, speaker = float(fields[3]), float(fields[4]), fields[7]
        except IndexError, ValueError:
            start = seconds = math.nan
        if not (0 <= start < math.inf and 0 <= seconds < math.inf):
            raise DuologueError(
                f"{path}, line {number} is not `SPEAKER file 1 start seconds <NA> <NA> name`."
            )
        turns[fields[1]].append(Turn(start, start + seconds, speaker))
    if not turns:
        raise DuologueError(f"{path} has no SPEAKER lines, so it is not RTTM.")
    return dict(turns)
