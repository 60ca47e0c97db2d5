"""More speakers from the same recordings: Praat changes their size, pitch and pace apart."""

import random
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import parselmouth
from sources import Said

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.io import read_audio, write_audio

_PITCH_RANGE_HZ = 75, 600
_MARGIN_SAMPLES = SAMPLE_RATE_HZ // 25  # Praat finds no pitch at a sound's edges


class Disguise(NamedTuple):
    """What each is multiplied by."""

    formants: float
    pitch: float
    melody: float
    length: float

    @classmethod
    def drawn(
        cls, rng: random.Random, formants: tuple[float, float], lengths: tuple[float, float]
    ) -> Disguise:
        size = rng.uniform(*formants)
        pitch = size ** rng.uniform(0.5, 2.5) * rng.uniform(0.88, 1.14)
        factors = size, pitch, rng.uniform(0.5, 1.6), rng.uniform(*lengths)
        return cls(*(round(factor, 2) for factor in factors))

    def of(self, said: Said, folder: Path) -> Said:
        # In Speech Commands, a speaker's files have the same name for every word.
        path = folder / ("-".join(map(str, (said.path.stem, *said.text.split(), *self))) + ".wav")
        if not path.exists():
            audio = np.pad(read_audio(said.path), _MARGIN_SAMPLES)
            with warnings.catch_warnings(action="ignore", category=parselmouth.PraatWarning):
                changed = parselmouth.praat.call(
                    parselmouth.Sound(audio, SAMPLE_RATE_HZ),
                    "Change speaker",
                    *_PITCH_RANGE_HZ,
                    *self,
                )
            margin = round(_MARGIN_SAMPLES * self.length)
            write_audio(path, changed.values[0, margin:-margin].clip(-1, 1).astype(np.float32))
        return said._replace(path=path)
