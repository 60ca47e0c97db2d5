"""How clear the voice is, beside its teacher."""

from collections.abc import Callable, Sequence

import numpy as np
from tqdm import tqdm

from duologue.data.teacher import Teacher
from duologue.evaluate.report import Report, Row
from duologue.evaluate.scoring import Judge, word_error_percent
from duologue.runtime.voice import Voice
from duologue.text.pronounce import pronounce


def evaluate_voice(
    voice: Voice, sentences: Sequence[str], judge: Judge, teacher: Teacher | None
) -> Report:
    speakers: dict[str, Callable[[str], np.ndarray]] = {
        "voice": lambda text: voice.speak(text).audio
    }
    if teacher:

        def read(text: str) -> np.ndarray:
            phrase = pronounce(text.split())
            assert phrase is not None  # the voice has just said it
            return teacher.say(phrase.phonemes)[0]

        speakers["teacher"] = read
    items = [
        {"text": text} | {name: judge(say(text)) for name, say in speakers.items()}
        for text in tqdm(sentences, unit="sentence", disable=None)
    ]
    rows: list[Row] = [
        {
            "speaker": name,
            "sentences": len(items),
            "WER %": word_error_percent(sentences, [item[name] for item in items]),
        }
        for name in speakers
    ]
    return Report("voice", rows, items)
