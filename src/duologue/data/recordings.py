"""Finding recordings with what lies beside them, and reading their one or two sides."""

import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from duologue.audio import FRAME_SAMPLES, SAMPLE_RATE_HZ
from duologue.audio.io import find_audio, probe, stream_audio
from duologue.audio.samples import regrouped
from duologue.data.lines import json_lines
from duologue.data.transcripts import TimedWord, Turn, read_rttm, read_transcript
from duologue.errors import DuologueError
from duologue.files import read_text

_BLOCK_SAMPLES = 120 * FRAME_SAMPLES
_COMPARED_BLOCKS = 30  # about five minutes
_SAME_SOUND = 0.9  # the correlation above which two channels are one mix, not two speakers
_HELD_OUT = re.compile(r"(?<![a-z])(eval(uation)?|val(id(ation)?)?|dev|test|held)(?![a-z])", re.I)
_SILENT = 1e-6  # of the other channel's energy
_BESIDE = (".json", ".txt", ".rttm")


def _is_manifest(path: Path) -> bool:
    with suppress(DuologueError):
        return {"path", "duration"} <= next(json_lines(path), ("", {}))[1].keys()
    return False


def _listed(manifest: Path) -> Iterator[Path]:
    for where, entry in json_lines(manifest):
        if not isinstance(name := entry.get("path"), str):
            raise DuologueError(f"{where} has no `path`.")
        near = manifest.parent / name  # or it is named from where the manifest was made
        yield Path(name) if Path(name).is_file() and not near.is_file() else near


def find_recordings(source: Path) -> dict[str, Path]:
    """By name: what moshi-finetune manifests list, or without any, all audio below a folder."""
    if source.suffix.lower() == ".jsonl" and source.is_file():
        manifests = [source]
    else:
        found = (path for path in source.rglob("[!.]*") if path.suffix.lower() == ".jsonl")
        manifests = sorted(filter(_is_manifest, found))
        held_out = [m for m in manifests if _HELD_OUT.search(str(m.relative_to(source)))]
        if 0 < len(held_out) < len(manifests):
            raise DuologueError(
                f"{held_out[0]} seems to be held out from the other manifests in {source}. "
                "Prepare each manifest into a folder of its own."
            )
    paths = [p for m in manifests for p in _listed(m)] if manifests else find_audio(source)
    if not paths:
        raise DuologueError(f"{source} lists no recordings.")
    root = source if source.is_dir() else source.parent
    return {Path(os.path.relpath(path, root)).as_posix(): path for path in paths}


def _beside(path: Path, suffix: str) -> Path | None:
    return next(filter(Path.is_file, map(path.with_suffix, (suffix, suffix.upper()))), None)


@dataclass(frozen=True, kw_only=True)
class Rules:
    two_channels: bool = False  # required
    whisper: bool = True  # may supply words or their times
    turns: Mapping[str, list[Turn]] | None = None  # by file stem, from one RTTM file for all
    main_speaker: str | None = None

    def stamp(self, path: Path, listener: object) -> str:
        """It changes with the recording, its files, or the `listener` if that supplies words."""
        heard_by = None if _beside(path, ".json") else listener
        files = filter(None, [path.is_file() and path, *(_beside(path, s) for s in _BESIDE)])
        facts = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
        return repr((facts, (self.turns or {}).get(path.stem), self.main_speaker, heard_by))


class Recording:
    """Making one checks whatever can be checked without decoding the audio."""

    def __init__(self, path: Path, rules: Rules) -> None:
        self.path, self._rules = path, rules
        self.channels, seconds = probe(path)
        if self.channels > 2:
            raise DuologueError(f"{path} has {self.channels} channels; it must have one or two.")
        self._main_turns = self._read_turns(seconds)
        self._check_two_sides("is mono")
        self.transcript, self.text = _beside(path, ".json"), None
        if self.transcript:
            self.words(seconds)
        elif not rules.whisper:
            raise DuologueError(f"{path} has no transcript, {path.with_suffix('.json').name}.")
        elif plain := _beside(path, ".txt"):
            self.text = read_text(plain)

    @property
    def split(self) -> bool:
        """Whether a diarizer's turns tell the sides apart."""
        return self._main_turns is not None

    @property
    def two_sides(self) -> bool:
        return self.split or self.channels == 2

    def _check_two_sides(self, fault: str) -> None:
        if self._rules.two_channels and not self.two_sides:
            raise DuologueError(
                f"{self.path} {fault}, and two channels are needed: the model's left and the "
                f"user's right. Or give its turns in {self.path.with_suffix('.rttm').name}."
            )

    def _read_turns(self, seconds: float | None) -> np.ndarray | None:
        """[turns, 2], in samples"""
        path, rules, turns = self.path, self._rules, None
        if file := _beside(path, ".rttm"):
            named = read_rttm(file)
            turns = next(iter(named.values())) if len(named) == 1 else named.get(path.stem)
        elif rules.turns is None or (self.channels == 2 and path.stem not in rules.turns):
            return None
        if not (turns := turns or (rules.turns or {}).get(path.stem)):
            raise DuologueError(f"{file or 'The RTTM file'} has no turns for {path}.")
        if seconds is not None and (last := max(turns).start) > seconds:
            raise DuologueError(f"{path} ends at {seconds:.2f} s, before its turn at {last} s.")
        speaker = rules.main_speaker
        if speaker is None:  # by speaking time, so that a diarizer's stray speakers are rare
            ends = np.cumsum([turn.end - turn.start for turn in turns])
            share = zlib.crc32(path.name.encode(errors="replace")) / 2**32
            speaker = turns[np.searchsorted(ends, share * ends[-1])].speaker
        if not (main := [turn[:2] for turn in turns if turn.speaker == speaker]):
            known = ", ".join(sorted({turn.speaker for turn in turns}))
            raise DuologueError(f"{path} has the speakers {known}, and not {speaker}.")
        return np.round(np.array(main) * SAMPLE_RATE_HZ).astype(np.int64)

    def _channels(self) -> Iterator[tuple[np.ndarray, ...]]:
        sides = (regrouped(stream_audio(self.path, side), _BLOCK_SAMPLES) for side in (0, 1))
        yield from zip(*sides, strict=True)

    def notice_mono(self) -> None:
        """Mono is often saved as stereo. As two sides, it would teach echoing, or silence."""
        if self.channels == 1 or self.split:
            return
        products, one_is_silent = np.zeros((2, 2)), False
        with closing(self._channels()) as blocks:  # type: ignore[type-var]
            for count, pair in enumerate(map(np.array, blocks), 1):
                products += pair @ pair.T
                quieter, louder = sorted(products.diagonal().tolist())
                one_is_silent = quieter <= _SILENT * louder
                if count >= _COMPARED_BLOCKS and not one_is_silent:
                    break
        if abs(products[0, 1]) > _SAME_SOUND * np.sqrt(products.diagonal().prod()):
            self.channels = 1
            self._check_two_sides("has the same sound on both channels")
        elif one_is_silent and not self.transcript:  # which would say whose side it is
            self.channels = 1
            self._check_two_sides("has a silent channel")

    def sides(self) -> Iterator[tuple[np.ndarray, ...]]:
        """Blocks of the main speaker's audio, each with the rest's if there is a second side."""
        if self.two_sides and not self.split:
            yield from self._channels()
            return
        for index, block in enumerate(regrouped(stream_audio(self.path), _BLOCK_SAMPLES)):
            if self._main_turns is None:
                yield (block,)
                continue
            main = np.zeros(len(block), bool)
            for start, end in (self._main_turns - index * _BLOCK_SAMPLES).clip(0, len(block)):
                main[start:end] = True
            yield block * main, block * ~main

    def words(self, seconds: float | None) -> list[TimedWord] | None:
        """Those of its timed transcript, if it has one."""
        if not self.transcript:
            return None
        return read_transcript(self.transcript, seconds, self.two_sides and not self.split)

    def on_their_sides(self, words: list[TimedWord]) -> list[TimedWord]:
        """After a split, a word belongs to the side that has the sound of its middle."""
        if self._main_turns is None:
            return words
        starts, ends = self._main_turns.T / SAMPLE_RATE_HZ
        middles = ((word, (word.start + word.end) / 2) for word in words)
        return [w._replace(main=bool(((starts <= t) & (t <= ends)).any())) for w, t in middles]
