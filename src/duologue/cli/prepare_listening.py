"""`duologue prepare backchannels` and `duologue prepare phrase`"""

import argparse
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from duologue.cli.options import Commands, command, positive
from duologue.errors import DuologueError

if TYPE_CHECKING:
    from duologue.data.shards import Record

_VOICES = [
    "en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high", "en_US-kristin-medium",
    "en_US-norman-medium",
]  # fmt: skip
_SPEAKERS_PER_SHARD, _TAKES_PER_SPEAKER = 100, 4


def add_kinds(kinds: Commands) -> None:
    backchannels = command(
        kinds, "backchannels", _backchannels, "Synthesise backchannels, and words like them."
    )
    backchannels.add_argument("words", type=Path, help="a folder of Speech Commands recordings")
    backchannels.add_argument(
        "--exclude", type=re.compile, help="leave out paths that match this pattern"
    )
    phrase = command(kinds, "phrase", _phrase, "Synthesise a phrase that is to stop the voice.")
    phrase.add_argument("phrase")
    for parser, takes in ((backchannels, 4), (phrase, 60)):
        parser.add_argument("--output", type=Path, required=True, help="a folder for the shards")
        parser.add_argument("--voices", nargs="+", default=_VOICES, help="Piper voices' names")
        parser.add_argument(
            "--takes", type=positive, default=takes, help=f"for each voice (default: {takes})"
        )


def _phonemes(text: str) -> str:
    from duologue.text.pronounce import pronounce

    if not (phrase := pronounce(text.split())):
        raise DuologueError(f"{text!r} has no words to say.")
    return phrase.phonemes[phrase.spans[0][0] : phrase.spans[-1][1]]


def _read_by_piper(options: argparse.Namespace, script: Sequence[tuple[str, str]]) -> None:
    """`script` holds texts and their phonemes."""
    import numpy as np

    from duologue.data.backchannels import as_record, retakes
    from duologue.data.shards import fill_shards
    from duologue.data.teacher import Teacher

    def read(voice: str) -> Iterator[Record]:
        teacher, rng = Teacher(voice), np.random.default_rng(zlib.crc32(voice.encode()))
        for text, phonemes in script:
            for audio in retakes(rng, lambda symbols: teacher.say(symbols)[0], phonemes):
                yield as_record(text, audio)

    fill_shards(options.output / "piper", options.voices, read, script)


def _backchannels(options: argparse.Namespace) -> None:
    import numpy as np

    from duologue.audio.io import find_audio, read_audio
    from duologue.data.backchannels import (
        BACKCHANNELS,
        LOOKALIKES,
        WAYS,
        as_record,
        by_speaker,
        spliced,
    )
    from duologue.data.shards import fill_shards, in_groups

    paths = find_audio(options.words)
    paths = [p for p in paths if not (options.exclude and options.exclude.search(p.as_posix()))]
    if not (speakers := by_speaker(paths)):
        raise DuologueError(f"{options.words} has no files named as yes/0a7c2a8d_nohash_0.wav is.")

    def splice(group: Sequence[tuple[str, dict[str, list[Path]]]]) -> Iterator[Record]:
        for speaker, files in group:
            rng = np.random.default_rng(int(speaker, 16))
            # Those who said only words with no useful sound would add nothing but words.
            for take in range(_TAKES_PER_SPEAKER if files.keys() - {"left", "right"} else 0):
                words = {word: read_audio(ps[take % len(ps)]) for word, ps in files.items()}
                for text, audio in spliced(rng, words):
                    if text in BACKCHANNELS or take < 2:
                        yield as_record(text, audio, speaker)

    groups = in_groups(sorted(speakers.items()), _SPEAKERS_PER_SHARD)
    fill_shards(options.output / "spliced", groups, splice, None)
    script = WAYS * options.takes
    script += [(word, _phonemes(word)) for word in LOOKALIKES] * -(-options.takes // 2)
    _read_by_piper(options, script)


def _phrase(options: argparse.Namespace) -> None:
    _read_by_piper(options, [(options.phrase, _phonemes(options.phrase))] * options.takes)
