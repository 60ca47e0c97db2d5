"""A picture of who spoke when."""

import itertools
import textwrap
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from duologue.audio import FRAME_SECONDS
from duologue.files import replacing
from duologue.runtime.recording import Transcript
from duologue.runtime.results import joined

_COLOURS = {"model": "#1f6fb2", "user": "#c75b12"}
_MOST_CAPTIONS = 60  # beyond this they would only cover one another


def draw_timeline(path: Path, peaks: np.ndarray, transcript: Transcript) -> None:
    """`peaks` is each frame's largest sample, [frames, (model, user)]."""
    seconds = (np.arange(len(peaks)) + 0.5) * FRAME_SECONDS
    figure = Figure((min(40, max(10, seconds[-1] / 2)), 4.5), layout="constrained")
    lanes = dict(zip(_COLOURS, figure.subplots(2, sharex=True), strict=True))
    for (speaker, lane), peak in zip(lanes.items(), peaks.T / max(peaks.max(), 1e-3), strict=True):
        lane.fill_between(seconds, -peak, peak, color=_COLOURS[speaker], linewidth=0.5)
        lane.set(ylabel=speaker, yticks=[], ylim=(-1, 3), xlim=(0, seconds[-1]))
        for event in transcript.events:
            if event.type == "interrupted":
                lane.axvline(event.time, color="0.3", linestyle="--", label="interrupted")
    turns = []
    for speaker in lanes:
        words = [word for word in transcript.words if word.speaker == speaker]
        pauses = [i for i in range(1, len(words)) if words[i].start - words[i - 1].end > 1]
        turns += [words[a:b] for a, b in itertools.pairwise([0, *pauses, len(words)]) if b > a]
    for turn in turns if len(turns) <= _MOST_CAPTIONS else []:
        width = max(24, round(7 * (turn[-1].end - turn[0].start)))
        caption = textwrap.fill(joined(turn), width, max_lines=6)
        lanes[turn[0].speaker].text(turn[0].start, 2.9, caption, size=8, va="top", parse_math=False)
    if lanes["user"].lines:
        figure.legend(handles=lanes["user"].lines[:1], loc="outside lower right", frameon=False)
    lanes["user"].set_xlabel("seconds")
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)
