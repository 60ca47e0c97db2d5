"""Working through many files, with progress, past those that cannot be read."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from duologue.audio import SAMPLE_RATE_HZ
from duologue.errors import DuologueError

# Passes blocks of audio through, and adds their length to the progress display.
Counted = Callable[[Iterable[np.ndarray]], Iterator[np.ndarray]]


def each_file(paths: Sequence[Path], work: Callable[[Path, Counted], str | None]) -> int:
    """Print what `work` returns for each path, or why it failed. Returns the exit code."""
    failed, samples = False, 0
    progress = tqdm(total=len(paths), unit="file", leave=False, disable=None, miniters=0)

    def counted(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        nonlocal samples
        for block in blocks:
            samples += len(block)
            progress.set_postfix_str(f"{samples // SAMPLE_RATE_HZ} s of audio", refresh=False)
            progress.update(0)
            yield block

    with progress:
        for path in paths:
            try:
                if (line := work(path, counted)) is not None:
                    progress.write(line, sys.stdout)
            except DuologueError as error:
                failed = True
                progress.write(f"duologue: {error}", sys.stderr)
            progress.update()
    return int(failed)
