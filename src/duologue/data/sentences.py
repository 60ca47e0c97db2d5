"""Sentences for the teacher to read."""

import json
import re
from pathlib import Path

from duologue.files import read_text

_QUESTION = re.compile(r"(wh\w+|how|is|are|do|does|did|can|could|will|would|should|am|may)\b")


def read_sentences(path: Path) -> list[str]:
    """One sentence a line, or CLINC150's JSON, which brings questions and numbers."""
    if path.suffix.lower() != ".json":
        return [line.strip() for line in read_text(path).splitlines() if line.strip()]
    queries = [query for query, _ in json.loads(read_text(path))["train"][::2]]
    return [query + ("?" if _QUESTION.match(query) else ".") for query in queries]
