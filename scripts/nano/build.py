"""Builds the corpus of a narrow talker from the source folders. The same command again resumes."""

import argparse
import math
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from calls import Caller, Mix
from scenes import HELD_OUT_VOICES, write_lines, write_replies, write_scenes
from sources import Sources

from duologue.cli import main as duologue
from duologue.cli.options import positive
from duologue.errors import DuologueError
from duologue.files import replacing

_USER_VOICES = (
    *(f"piper:en_US-{name}-medium" for name in ("john", "kristin", "kristin", "norman") * 2),
    *(f"command:flite -voice {name} -o {{output}}" for name in ("slt", "rms", "awb", "kal16")),
    *(f"command:espeak-ng -v {name} -w {{output}}" for name in ("en-gb+f3", "en-gb-x-rp")),
)


class Part(NamedTuple):
    folder: str
    calls: int  # of about 45 s each
    corpora: tuple[str, ...]  # of real digits
    mix: Mix


_AN4, _OTHERS = ("an4",), ("speechocean762", "speech-commands")
_TALK = Mix(digits_share=0.06, real_share=1, late_share=0.12, late_seconds=(0.1, 1.3))
_DIGITS = Mix(
    digits_share=0.75, words_share=0.06, real_share=1, everyday_share=0.3, interrupted_share=0.2,
    late_share=0.08, disguised_share=0.75,
)  # fmt: skip
_OVERLAPS = _TALK._replace(
    digits_share=0.1, words_share=0.18, everyday_share=0.25, backchannel_share=0.6
)
_WORDS = _OVERLAPS._replace(
    digits_share=0.08, words_share=0.55, sentences_share=0.1, interrupted_share=0.36,
    backchannel_share=0.8, late_share=0.05, disguised_share=0.6, formants=(0.85, 1.2),
    lengths=(0.8, 1.4),
)  # fmt: skip
_PLAIN = Mix("plain", lull_share=0, silence_share=0, interrupted_share=0, backchannel_share=0)
# AN4's adults become slow children, and speechocean762's children grow up.
_YOUNGER = _DIGITS._replace(formants=(0.92, 1.3), lengths=(0.9, 2))
_OLDER = _DIGITS._replace(formants=(0.8, 1.08), lengths=(0.75, 1.35))
_PARTS = (
    Part("validation", 30, _AN4 + _OTHERS, Mix(real_share=0.8)),
    Part("train/first/without-an4/plain", 150, _OTHERS, _PLAIN),
    Part("train/first/without-an4/lively", 570, _OTHERS, Mix()),
    Part("train/first/without-an4/late", 330, _OTHERS, Mix(late_share=0.25)),
    Part("train/first/an4", 450, _AN4, Mix(real_share=1, late_share=0.12)),
    Part("train/first/talk", 470, _AN4, _TALK),
    Part("train/later/overlaps", 1200, _AN4 + _OTHERS, _OVERLAPS),
    Part("train/later/younger", 750, _AN4, _YOUNGER),
    Part("train/later/older", 750, _OTHERS, _OLDER),
    Part("train/later/words", 900, _AN4 + _OTHERS, _WORDS),
)


def _build_part(sources: Sources, corpus: Path, seed: int, scale: float) -> int:
    """`seed` is its place in `_PARTS`."""
    part, work = _PARTS[seed], corpus / "work"
    split = part.folder.split("/")[0]
    people = [person for person in sources.people if person.corpus in part.corpora]
    caller = Caller(sources, split, people, work / "digits", part.mix)
    names = (f"{part.folder}-{index}" for index in range(math.ceil(scale * part.calls)))
    scripts = work / f"scripts-{seed}.jsonl"
    write_lines(scripts, ({"messages": caller.call(name)} for name in names))
    style = Path(__file__).with_name(f"{part.mix.style}.toml")
    arguments = [
        "prepare", "conversations", scripts, "--output", corpus / part.folder, "--seed", seed,
        "--style", style, "--noises", work / "noises" / split,
        "--bits", 8, *(f"--user-voice={voice}" for voice in _USER_VOICES),
    ]  # fmt: skip
    return duologue(list(map(str, arguments)))


def build(root: Path, corpus: Path, scale: float, scenes: int) -> int:
    sources = Sources(root)
    for split in ("train", "validation"):
        for path in sources.noises[split]:
            with replacing(corpus / "work/noises" / split / path.name) as scratch:
                shutil.copyfile(path, scratch)
    for seed in range(len(_PARTS)):
        if failure := _build_part(sources, corpus, seed, scale):
            return failure
    for split in HELD_OUT_VOICES:
        write_scenes(sources, split, corpus / "scenes" / split, corpus / "work/digits", scenes)
    write_replies(corpus / "scenes")
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--percent", type=positive, default=100, help="of the usual calls")
    parser.add_argument("--scenes", type=positive, default=5, help="of each kind of small talk")
    o = parser.parse_args()
    try:
        sys.exit(build(o.sources.resolve(), o.corpus.resolve(), o.percent / 100, o.scenes))
    except DuologueError as error:
        sys.exit(str(error))
