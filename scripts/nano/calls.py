"""Scripts of calls: digits to read back, small talk, and what must not get an answer."""

import random
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from sources import DIGITS, NAMES, Person, Run, Said, Sources
from voices import Disguise

from duologue.files import read_text

Message = dict[str, Any]
ANSWERS = tomllib.loads(read_text(Path(__file__).with_name("answers.toml")))
_EXCHANGES = 9
_LEAD_INS = ("The number is,", "Read this back,", "Repeat after me,", "My code is,", "It is, um,")
_MOST_DIGITS, _PAUSE_SECONDS = 5, (0.3, 1.2)
_GAP_SECONDS = 0.2  # before an answer
_YIELDED_GAP_SECONDS = 0.5  # after a word or two that stop it, or it would not seem to have stopped
_SYNTHETIC_DIGIT_SECONDS = 0.4
# Real words that are no backchannels, with their answers and how often they are said.
# From "stop" alone, a model learns its 332 speakers, and talks on through a word that it doubts.
_WORDS = {"stop": ("cancel", 7), "no": ("cancel", 2), "left": ("other", 3)}
_WORDS |= dict.fromkeys(("go", "up", "down", "on", "off"), ("other", 1))


class Exchange(NamedTuple):
    asked: list[Message]
    answer: str
    gap_seconds: float = _GAP_SECONDS


def _patience_seconds(digit_seconds: float) -> float:
    """Only silence shows that a string of digits is over, and slow speakers pause for longer."""
    return round(min(max(0.6 * digit_seconds, 0.24), 0.56), 2)


def _read_back(asked: list[Message], names: list[str], digit_seconds: float) -> Exchange:
    gap = _patience_seconds(digit_seconds) if len(names) < _MOST_DIGITS else _GAP_SECONDS
    return Exchange(asked, ", ".join(names) + ".", gap)


def _user(said: str | Said, **keys: Any) -> Message:
    if isinstance(said, str):
        return {"role": "user", "content": said, **keys}
    return {"role": "user", "content": said.text, "audio": str(said.path), **keys}


class Mix(NamedTuple):
    """What a call is made of."""

    style: str = "lively"  # the file that times the call and gives it a microphone
    digits_share: float = 0.42  # of the exchanges
    words_share: float = 0.03  # of the exchanges: one word, in a real voice
    sentences_share: float = 0.05  # of the exchanges: a real sentence that it does not understand
    real_share: float = 0.6  # of the digit strings, which are in real voices
    everyday_share: float = 0.0  # of the small talk, which has our own short phrasings
    lull_share: float = 0.035  # of the exchanges, which come after noises
    silence_share: float = 0.045  # of the exchanges, which come after a long silence
    interrupted_share: float = 0.42  # of the long answers; a single word interrupts twice as often
    backchannel_share: float = 0.25  # of the other long answers
    late_share: float = 0.0  # of the answers, so that a model that misses its moment still answers
    late_seconds: tuple[float, float] = (0.08, 0.5)
    disguised_share: float = 0.0  # of the real digit strings and words
    formants: tuple[float, float] = (1, 1)  # what a disguise multiplies them by
    lengths: tuple[float, float] = (1, 1)


class Caller:
    def __init__(
        self, sources: Sources, split: str, people: list[Person], clips: Path, mix: Mix
    ) -> None:
        self._sources, self._split, self._clips, self._mix = sources, split, clips, mix
        self._people = [person for person in people if person.split == split and person.runs]
        self._phrasings = sources.phrasings[split]
        self._rng = random.Random()
        self._digit_counts = [sum(len(run.words) for run in p.runs) for p in self._people]

    def _later(self, said: str | Said, seconds: tuple[float, float]) -> Message:
        return _user(said, gap_seconds=round(self._rng.uniform(*seconds), 2))

    def _word(self, *words: str) -> Said:
        said = self._rng.choice(self._sources.words[self._split, self._rng.choice(words)])
        disguise = self._disguise()
        return disguise.of(said, self._clips) if disguise else said

    def _disguise(self) -> Disguise | None:
        rng, mix = self._rng, self._mix
        is_disguised = rng.random() < mix.disguised_share
        return Disguise.drawn(rng, mix.formants, mix.lengths) if is_disguised else None

    def _digit_count(self) -> int:
        return self._rng.choice([2, 3, 3, 4, 4, _MOST_DIGITS])

    def _pieces(self) -> list[Run]:
        """Half of the strings join single digits, so that no order is likelier than another."""
        rng, left, spliced = self._rng, self._digit_count(), self._rng.random() < 0.5
        runs, pieces = rng.choices(self._people, self._digit_counts)[0].runs, []
        while left:
            (run,) = rng.choices(runs, [len(run.words) for run in runs])
            length = 1 if spliced else min(left, len(run.words))
            first = rng.randint(0, len(run.words) - length)
            if length == left and rng.random() < 0.5:  # with the melody of an end
                first = len(run.words) - length
            pieces.append(run.part(first, first + length))
            left -= length
        return pieces

    def _real_digits(self) -> Exchange:
        rng, pieces = self._rng, self._pieces()
        names = [NAMES[DIGITS[word]] for piece in pieces for word in piece.words]
        clips = [piece.cut(self._clips) for piece in pieces]
        digit_seconds = sum(piece.seconds for piece in pieces) / len(names)
        if disguise := self._disguise():
            clips = [disguise.of(clip, self._clips) for clip in clips]
            digit_seconds *= disguise.length
        gaps = (0.0, 0.04), (0.0, _patience_seconds(digit_seconds) - 0.08)
        asked = [_user(clips[0])]
        for clip in clips[1:]:
            # After two digits, a pause could not be told from the end.
            pauses = len(asked) == len(pieces[0].words) == 1 and rng.random() < 0.25
            asked.append(self._later(clip, _PAUSE_SECONDS if pauses else rng.choice(gaps)))
        return _read_back(asked, names, digit_seconds)

    def _synthetic_digits(self) -> Exchange:
        rng, names = self._rng, self._rng.choices(NAMES, k=self._digit_count())
        said = " ".join("oh" if name == "zero" and rng.random() < 0.3 else name for name in names)
        asked = [_user(said)]
        if rng.random() < 0.2:
            asked = [_user(rng.choice(_LEAD_INS)), self._later(said, (0.1, _PAUSE_SECONDS[1]))]
        return _read_back(asked, names, _SYNTHETIC_DIGIT_SECONDS)

    def _small_talk(self) -> Exchange:
        rng, phrasings = self._rng, self._phrasings
        kind = intent = rng.choice([*ANSWERS, "other", "other"])
        if kind == "other":
            intent = rng.choice([name for name in phrasings if name not in ANSWERS])
        elif rng.random() < self._mix.everyday_share:
            phrasings = self._sources.everyday
        words = rng.choice(phrasings[intent]).split()
        if len(words) < 5 or rng.random() < 0.88:
            return Exchange([_user(" ".join(words))], ANSWERS[kind][0])
        at = rng.randint(1, len(words) // 2)
        begun, rest = " ".join(words[:at]).rstrip(",") + ",", " ".join(words[at:])
        return Exchange([_user(begun), self._later(rest, _PAUSE_SECONDS)], ANSWERS[kind][0])

    def _real_word(self) -> Exchange:
        (word,) = self._rng.choices(list(_WORDS), [weight for _, weight in _WORDS.values()])
        return Exchange([_user(self._word(word))], ANSWERS[_WORDS[word][0]][0])

    def _real_sentence(self) -> Exchange:
        return Exchange([_user(self._rng.choice(self._sources.sentences))], ANSWERS["other"][0])

    def _lull(self) -> list[Message]:
        """Noises after silences, which get no answer."""
        rng, noises = self._rng, self._sources.noises[self._split]
        return [
            self._later(Said(rng.choice(noises), ""), (0.2, 2)) for _ in range(rng.randint(1, 3))
        ]

    def _kinds(self) -> list[Callable[[], Exchange]]:
        mix = self._mix
        shares = {
            self._real_digits: mix.digits_share * mix.real_share,
            self._synthetic_digits: mix.digits_share * (1 - mix.real_share),
            self._real_word: mix.words_share,
            self._real_sentence: mix.sentences_share * (self._split == "train"),
        }
        shares[self._small_talk] = 1 - sum(shares.values())
        return self._rng.choices(list(shares), list(shares.values()), k=_EXCHANGES)

    def call(self, seed: str) -> list[Message]:
        rng, mix, messages, answer = self._rng, self._mix, list[Message](), ""
        rng.seed(seed)
        for kind in self._kinds():
            is_long = len(answer.split()) > 3  # the answer before this exchange
            asked, answer, gap = kind()
            is_brief = sum(len(message["content"].split()) for message in asked) < 3
            chance = rng.random()
            if chance < mix.lull_share:
                messages += self._lull()
            elif chance < mix.lull_share + mix.silence_share:
                asked[0]["gap_seconds"] = round(rng.expovariate(0.3) % 15, 2)
            elif is_long and rng.random() < mix.interrupted_share * (1 + (kind == self._real_word)):
                asked[0]["timing"] = "interruption"
                gap = max(gap, _YIELDED_GAP_SECONDS * is_brief)
            elif is_long and rng.random() < mix.backchannel_share:
                messages.append(_user(self._word("yes", "right"), timing="backchannel"))
            if rng.random() < mix.late_share:
                gap = round(gap + rng.uniform(*mix.late_seconds), 2)
            messages += [*asked, {"role": "assistant", "content": answer, "gap_seconds": gap}]
        return messages
