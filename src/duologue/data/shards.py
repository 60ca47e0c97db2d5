"""Shards: files of records, each record a few named arrays of any length."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from duologue import stored
from duologue.errors import DuologueError

Record = dict[str, np.ndarray]


def write_shard(path: Path, records: Sequence[Record], origin: str = "", **facts: Any) -> None:
    """Each field is stored end to end along its first axis, beside the records' lengths."""
    arrays = {}
    for name in records[0] if records else ():
        arrays[name] = np.concatenate([record[name] for record in records])
        arrays[f"{name}.lengths"] = np.array([len(record[name]) for record in records])
    stored.write(path, "shard", arrays, origin=origin, **facts)


def read_shard(path: Path, *, mapped: bool = False) -> list[Record]:
    """If `mapped`, the arrays stay on the disk until they are used."""
    arrays, _ = stored.read(path, "shard", arrays=not mapped)
    if mapped:
        from safetensors.torch import load_file  # its NumPy reader copies

        arrays = {name: tensor.numpy() for name, tensor in load_file(path).items()}
    columns = {
        name: np.split(array, np.cumsum(arrays[f"{name}.lengths"])[:-1])
        for name, array in arrays.items()
        if not name.endswith(".lengths")
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def read_record(path: Path, index: int) -> Record:
    """One record, without reading the others."""
    record = {}
    with stored.opened(path, "shard") as (file, _):
        for name in file.keys():  # noqa: SIM118
            if not name.endswith(".lengths"):
                lengths, column = file.get_tensor(f"{name}.lengths"), file.get_slice(name)
                start = int(lengths[:index].sum())
                record[name] = (
                    column[start : start + int(lengths[index])]
                    if lengths[index]
                    else np.zeros((0, *column.get_shape()[1:]), np.uint8)
                )
    return record


def shard_paths(folder: Path) -> list[Path]:
    if paths := sorted(folder.glob("*.shard")):
        return paths
    raise DuologueError(f"{folder} holds no shards. Make them with `duologue prepare`.")


def read_shards(folder: Path) -> Iterator[Record]:
    for path in shard_paths(folder):
        yield from read_shard(path)


def in_groups[Source](items: Sequence[Source], size: int) -> list[Sequence[Source]]:
    return [items[first : first + size] for first in range(0, len(items), size)]


def check_rank(rank: int, ranks: int) -> None:
    if not 0 <= rank < ranks:
        raise DuologueError(f"The rank is {rank}; it must be from 0 to {ranks - 1}.")


def fill_shards[Source](
    folder: Path,
    sources: Sequence[Source],
    make: Callable[[Source], Iterable[Record]],
    settings: object,
    rank: int = 0,
    ranks: int = 1,
) -> None:
    """Write this rank's share of the shards, one for each source.

    A shard is kept if it was made from the same source and settings, so a second run resumes.
    """
    check_rank(rank, ranks)
    missing = []
    for index in range(rank, len(sources), ranks):
        path = folder / f"{index:05d}.shard"
        origin = hashlib.sha256(repr((sources[index], settings)).encode()).hexdigest()[:16]
        if not path.exists():
            missing.append((path, sources[index], origin))
        elif stored.read(path, "shard", arrays=False)[1].get("origin") != origin:
            raise DuologueError(f"{path} was made from other input. Choose a new output folder.")
    for path, source, origin in tqdm(missing, desc=folder.name, unit="shard"):
        write_shard(path, list(make(source)), origin)


def pack_text(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)


def unpack_text(array: np.ndarray) -> str:
    return array.tobytes().decode()
