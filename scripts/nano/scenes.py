"""The held-out speakers, voice and phrasings, as a manifest for `duologue eval scenes`."""

import itertools
import json
import random
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from calls import ANSWERS
from sources import DIGITS, NAMES, Sources

from duologue.audio import SAMPLE_RATE_HZ
from duologue.audio.io import read_audio, write_audio
from duologue.data.microphone import SPEECH_DB, speech_level_db
from duologue.files import write_text
from duologue.runtime.loaders import load_voice
from duologue.train.prepare.speakers import piper_speaker

HELD_OUT_VOICES = {"validation": "en_US-ljspeech-medium", "test": "en_GB-cori-high"}
_LONG_ANSWERS = ("tell_joke", "fun_fact", "what_can_i_ask_you")
_PROMPTS = 8
_NOISE_CLIPS = 12  # of five seconds
_OTHERS_PER_KIND = 5  # times as many scenes as a kind of small talk has


def _triples(sources: Sources, corpus: str, split: str, clips: Path) -> Iterator[tuple[Path, str]]:
    """Three digits as they were said in a row, from the end of each run."""
    people = (p for p in sources.people if (p.corpus, p.split) == (corpus, split))
    for run in (run for person in people for run in person.runs):
        for end in range(len(run.words), 2, -3):
            path, text = run.part(end - 3, end).cut(clips)
            yield path, "".join(str(DIGITS[word]) for word in text.split())


def _scenes(
    sources: Sources, split: str, folder: Path, clips: Path, count: int
) -> Iterator[dict[str, Any]]:
    rng, numbers, say = random.Random(0), itertools.count(), piper_speaker(HELD_OUT_VOICES[split])
    many = _OTHERS_PER_KIND * count

    def saved(audio: np.ndarray) -> str:
        levelled = audio * 10 ** ((SPEECH_DB - speech_level_db(audio)) / 20)
        name = f"{next(numbers):04d}.wav"
        write_audio(folder / name, np.pad(levelled.clip(-1, 1), (SAMPLE_RATE_HZ // 2, 0)))
        return name

    def words(*texts: str) -> list[str]:
        said = [clip for text in texts for clip in sources.words[split, text]]
        return [saved(read_audio(clip.path)) for clip in rng.sample(said, min(many, len(said)))]

    strings, prompts = [], []
    for corpus in ("an4", "speechocean762"):
        for path, digits in _triples(sources, corpus, split, clips):
            strings.append(saved(read_audio(path)))
            yield {"path": strings[-1], "kind": f"digits, {corpus}", "digits": digits}
    phrasings = sources.phrasings[split]
    others = [text for intent in phrasings if intent not in ANSWERS for text in phrasings[intent]]
    for intent, (_, key) in ANSWERS.items():
        texts = others if intent == "other" else phrasings[intent]
        for text in rng.sample(texts, min(count, len(texts))):
            scene = {"path": saved(say(text, 0).audio), "text": text, "answers": [key]}
            yield scene | {"kind": "small talk"}
            prompts += [scene] * (intent in _LONG_ANSWERS)
    for kind, overlaps in (
        ("interruption", [*words("stop"), *strings[:many]]),
        ("backchannel", words("yes", "right")),
    ):
        for scene, overlap in zip(itertools.cycle(prompts), overlaps):
            yield scene | {"kind": kind, "overlap": overlap, "takes_floor": kind == "interruption"}
    yield from (scene | {"kind": "echo", "echo": 0.2} for scene in prompts)
    for _ in range(count):
        noises = map(read_audio, rng.choices(sources.noises[split], k=_NOISE_CLIPS))
        yield {"path": saved(np.concatenate(list(noises))), "kind": "noise", "silent": True}


def write_lines(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries))


def write_scenes(sources: Sources, split: str, folder: Path, clips: Path, count: int) -> None:
    """`count` is for each kind of small talk. The same recordings also serve a recogniser."""
    scenes = list(_scenes(sources, split, folder, clips, count))
    write_lines(folder / "scenes.jsonl", scenes)
    talk = [scene for scene in scenes if scene["kind"] == "small talk"]
    digits = [scene for scene in scenes if "digits" in scene]
    write_lines(folder / "small-talk.jsonl", ({k: s[k] for k in ("path", "text")} for s in talk))
    write_lines(folder / "digits.jsonl", ({"path": s["path"], "text": s["digits"]} for s in digits))
    # For one long call, in which every minute should have both kinds.
    write_lines(folder / "mixed.jsonl", random.Random(0).sample(talk + digits, len(talk + digits)))


def write_replies(folder: Path) -> None:
    """Things that the model might say: as text for a TTS, and as prompts to go on from."""
    rng, voice = random.Random(0), load_voice()
    answers = [text for text, _ in ANSWERS.values()]
    strings = [", ".join(rng.choices(NAMES, k=5)) + "." for _ in answers]
    write_text(folder / "replies.txt", "\n".join(answers + strings) + "\n")
    for number in range(_PROMPTS):
        speech = voice.speak(" ".join(rng.sample(answers, 4)), seed=number)
        write_audio(folder / "prompts" / f"{number}.wav", speech.audio)
