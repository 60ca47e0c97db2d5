"""Where cached data lives, and writing that never leaves half a file."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from duologue.errors import DuologueError

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    return Path(os.environ.get("DUOLOGUE_CACHE") or platformdirs.user_cache_dir("duologue"))


def announce(message: str) -> None:
    """Tell someone at a terminal why filling a cache keeps them waiting."""
    if sys.stderr and sys.stderr.isatty():
        print(message, file=sys.stderr)


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block finishes."""
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise DuologueError(f"Cannot write {path}: it exists and is not a regular file.")
    target.parent.mkdir(parents=True, exist_ok=True)
    scratch = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        scratch.touch()
    except OSError as error:
        raise DuologueError(f"Cannot write {path}: {error.strerror}.") from error
    try:
        yield scratch
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path`, which must be new or empty, once it is whole."""
    path = path.resolve()
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise DuologueError(f"{path} already exists. Choose a new folder.")
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for file in scratch.iterdir():  # safetensors writes private files, whatever the umask
            file.chmod(scratch.stat().st_mode & 0o666)
        if path.exists():
            path.rmdir()
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def decode_text(data: bytes, origin: StrPath) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DuologueError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error


def read_text(path: StrPath) -> str:
    return decode_text(Path(path).read_bytes(), path)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8")
