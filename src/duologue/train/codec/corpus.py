"""A folder of recordings, cached as samples and the teacher's targets, to cut rows from anywhere.

Each recording has a plain file of either in the cache, so memory stays flat, a stopped run goes on
where it was, and runs share the work.
"""

import functools
import hashlib
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from duologue.audio import FRAME_SAMPLES
from duologue.audio.io import find_audio, stream_audio
from duologue.audio.samples import from_int16, regrouped, to_int16, whole_frames
from duologue.errors import DuologueError
from duologue.files import cache_folder, replacing
from duologue.settings import SettingError
from duologue.train import ranks
from duologue.train.codec.recipe import CodecRecipe

if TYPE_CHECKING:
    from duologue.train.codec.teacher import SpeechEncoder

_CACHE_VERSION = 1
_PIECE_FRAMES = 250  # what the teacher hears at once
_VALIDATION_SHARE = 16  # one speaker in this many
_logger = logging.getLogger(__name__)


class Recording(NamedTuple):
    source: Path
    frames: int
    audio_file: Path  # int16 [frames, 1920]
    targets_file: Path | None  # float16 [frames, width]

    def _read(self, path: Path, dtype: type, first: int, count: int) -> np.ndarray:
        return np.array(np.memmap(path, dtype, "r").reshape(self.frames, -1)[first : first + count])

    def audio(self, first: int, count: int) -> np.ndarray:
        return from_int16(self._read(self.audio_file, np.int16, first, count).ravel())

    def targets(self, first: int, count: int) -> np.ndarray:
        assert self.targets_file
        return self._read(self.targets_file, np.float16, first, count)


class Cut(NamedTuple):
    recording: Recording
    first: int
    frames: int


class Corpus:
    def __init__(self, recordings: list[Recording]) -> None:
        self.recordings = recordings
        self._ends = np.cumsum([recording.frames for recording in recordings])

    def draw(self, rng: np.random.Generator, frames: int) -> Iterator[Cut]:
        """One row. A recording that is too short is followed by another, so nothing is padding."""
        while frames:
            index = np.searchsorted(self._ends, rng.integers(self._ends[-1]), "right")
            recording = self.recordings[index]
            taken = min(frames, recording.frames)
            yield Cut(recording, int(rng.integers(recording.frames - taken + 1)), taken)
            frames -= taken


def _identity(path: Path) -> tuple[str, int, int]:
    return str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns


def _cached(suffix: str, key: object, blocks: Callable[[], Iterable[np.ndarray]]) -> Path:
    name = hashlib.sha256(repr((_CACHE_VERSION, key)).encode()).hexdigest()
    path = cache_folder() / "recordings" / name[:2] / f"{name[2:32]}.{suffix}"
    if not path.exists():
        with replacing(path) as scratch, open(scratch, "wb") as file:
            for block in blocks():
                file.write(block.tobytes())
    return path


def _samples(path: Path) -> Iterator[np.ndarray]:
    for block in regrouped(stream_audio(path), _PIECE_FRAMES * FRAME_SAMPLES):
        yield to_int16(whole_frames(block))


def _recordings(paths: list[Path], recipe: CodecRecipe, device: str) -> Iterator[Recording]:
    @functools.cache
    def teacher() -> SpeechEncoder:
        from duologue.train.codec.teacher import SpeechEncoder  # slow, and often not needed

        return SpeechEncoder(recipe.teacher, ranks.own_device(device), recipe.bfloat16)

    def targets(recording: Recording) -> Iterator[np.ndarray]:
        for first in range(0, recording.frames, _PIECE_FRAMES):
            yield teacher().targets(recording.audio(first, _PIECE_FRAMES)).astype(np.float16)

    local = Path(recipe.teacher.model)
    teacher_files = [_identity(path) for path in sorted(local.glob("*.*"))]
    teacher_key = recipe.teacher, recipe.bfloat16, teacher_files
    for path in tqdm(paths, "recordings", unit="file", delay=2, disable=ranks.rank() > 0):
        try:
            audio = _cached("audio", _identity(path), functools.partial(_samples, path))
        except DuologueError as error:
            if str(path) not in str(error):  # the cache's fault, not the recording's
                raise
            _logger.warning("Skipped: %s", error)
            continue
        recording = Recording(path, audio.stat().st_size // (2 * FRAME_SAMPLES), audio, None)
        if recording.frames and recipe.distils:
            make = functools.partial(targets, recording)
            file = _cached("targets", (audio.name, teacher_key), make)
            recording = recording._replace(targets_file=file)
        if recording.frames:
            yield recording


def _speaker(path: Path, folder: Path, pattern: str) -> str:
    name = path.relative_to(folder if folder.is_dir() else folder.parent).as_posix()
    if match := re.search(pattern or "(.+)", name):
        return match[1] or ""
    raise SettingError("speaker", f"is {pattern!r}, which finds no speaker in {name}.")


def load_corpora(folder: Path, recipe: CodecRecipe, device: str) -> tuple[Corpus, Corpus]:
    """For training and for validation. They share a speaker only if there is no other."""
    paths = find_audio(folder)
    hashes = {path: zlib.crc32(_speaker(path, folder, recipe.speaker).encode()) for path in paths}
    start = len(paths) * ranks.rank() // ranks.count()  # the others fill the rest meanwhile
    recordings = sorted(_recordings(paths[start:] + paths[:start], recipe, device))
    if not recordings:
        raise DuologueError(f"{folder} holds no recording that can be read.")
    speakers = {hashes[recording.source] for recording in recordings}
    held_out = {speaker for speaker in speakers if speaker % _VALIDATION_SHARE == 0}
    if held_out in (set(), speakers):
        held_out = {min(speakers)}
    training = [r for r in recordings if hashes[r.source] not in held_out]
    return Corpus(training or recordings), Corpus(
        [r for r in recordings if hashes[r.source] in held_out]
    )
