"""A measurement's result: a table to read, and the same as JSON."""

import json
import os
import platform
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import llvmlite.binding
import torch

from duologue.files import write_text

REPORT_VERSION = 1
Row = dict[str, Any]


def mean(values: Iterable[Any], scale: float = 1) -> float | None:
    """Of those that are not None."""
    known = [value for value in values if value is not None]
    return scale * statistics.fmean(known) if known else None


def median(values: Sequence[float]) -> float | None:
    return statistics.median(values) if values else None


def grouped(items: Sequence[Row], key: str) -> dict[str, Sequence[Row]]:
    """By their value of `key`, and last "all"."""
    groups: dict[str, list[Row]] = {}
    for item in items:
        groups.setdefault(item[key], []).append(item)
    groups.pop("all", None)
    return {**groups, "all": items}


def shares(items: Sequence[Row], key: str, score: str) -> list[Row]:
    """Each group's mean score, in percent."""
    return [
        {key: name, "count": len(own), f"{score} %": mean((item[score] for item in own), 100)}
        for name, own in grouped(items, key).items()
    ]


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "" if value is None else str(value)


@dataclass(frozen=True)
class Report:
    name: str
    rows: list[Row]
    items: list[Row] = field(default_factory=list)  # one for each trial; in the JSON only

    def table(self) -> str:
        columns = list(dict.fromkeys(key for row in self.rows for key in row))
        cells = [columns, *([_cell(row.get(key)) for key in columns] for row in self.rows)]
        widths = [max(len(line[i]) for line in cells) for i in range(len(columns))]
        cells.insert(1, ["-" * width for width in widths])
        lines = (" | ".join(map(str.ljust, line, widths, strict=True)) for line in cells)
        return "\n".join(f"| {line} |" for line in lines)

    def write(self, path: Path) -> None:
        machine = {
            "processor": llvmlite.binding.get_host_cpu_name(),
            "cores": os.cpu_count(),
            "system": platform.system(),
            "torch": torch.__version__,
        }
        document = {"version": REPORT_VERSION, "machine": machine, **vars(self)}
        write_text(path, json.dumps(document, indent=1, ensure_ascii=False))
