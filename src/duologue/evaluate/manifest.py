"""Lists of trials as JSON Lines: one object a line, with paths relative to the list."""

import dataclasses
from pathlib import Path

from duologue.data.lines import json_lines
from duologue.errors import DuologueError
from duologue.settings import from_table


def read_manifest[Entry](
    path: Path, kind: type[Entry], files: tuple[str, ...], *, other_keys: bool = False
) -> list[Entry]:
    """Each line as the dataclass `kind`. The keys in `files` must name files that exist."""
    known, entries = {field.name for field in dataclasses.fields(kind)}, []  # type: ignore[arg-type]
    for where, table in json_lines(path):
        for key in files:
            if isinstance(table.get(key), str):
                if not (file := path.parent / table[key]).is_file():
                    raise DuologueError(f"{where} names {file}, which is not a file.")
                table[key] = str(file)
        kept = {key: value for key, value in table.items() if key in known or not other_keys}
        entries.append(from_table(kind, kept, where))
    if not entries:
        raise DuologueError(f"{path} lists nothing.")
    return entries
