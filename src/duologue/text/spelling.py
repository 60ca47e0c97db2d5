"""How one written word is said between its neighbours, and the punctuation that it ends with."""

import re
import unicodedata
from collections.abc import Sequence

from duologue.text.abbreviations import expand, month_named, opens_sentence
from duologue.text.markup import say_address, without_markup
from duologue.text.numbers import Around, say_measure, say_numbers

_OPENING = re.compile(r"(?:[\"'(\[{*_`|¿¡•…—]|~~|!\[|<(?=[a-z])|#(?!\d)|\.{2,}|\s)*")
_CLOSING = ".,;:!?…—–\"')]}*_`~| "
_SIGNS = {
    "−": " minus ", "<=": " at most ", "≤": " at most ", ">=": " at least ", "≥": " at least ",
    "->": " to ", "=>": " to ", "→": " to ", "!=": " is not ", "≠": " is not ", "≈": " about ",
    "<": " less than ", ">": " greater than ", "±": " plus or minus ", "√": " the square root of ",
    "∞": " infinity ", "°C": " degrees Celsius", "°F": " degrees Fahrenheit", "°": " degrees ",
    "§": " section ", "C#": "C sharp", "F#": "F sharp", "π": " pi ", "Ω": " ohms ", "α": " alpha ",
    "β": " beta ", "γ": " gamma ", "Δ": " delta ", "θ": " theta ", "λ": " lambda ", "μ": " mu ",
    "σ": " sigma ", "ß": "ss", "ø": "o", "Ø": "O", "æ": "ae", "œ": "oe", "ł": "l", "Ł": "L",
    "đ": "d", "ð": "th", "þ": "th", "ı": "i",
}  # fmt: skip
_SIGN = re.compile("|".join(map(re.escape, _SIGNS)))
_BETWEEN_NUMBERS = {"-": "to", "–": "to", "*": "times", "x": "times", "/": "divided by"}
_INNER_PAUSE = re.compile(r"—|--+|\.{2,}|[|;]|(?<=[a-z])[,!?](?=\w)")
_PRODUCT = re.compile(r"(?<=\b\w)\*(?=\w\b)")
_TELEPHONE = re.compile(r"(?<!\S)\+\d{1,3}(?: \d{2,4}\b){3,}")
_KEPT_SIGNS = "'-.,/%&+=@$£€×÷"


def _parts(word: str) -> tuple[str, str]:
    """The word itself, and the punctuation and markup after it."""
    word = without_markup(word)
    word = word[_OPENING.match(word).end() :] if word.strip(_CLOSING) else word  # type: ignore[union-attr]
    body = word.rstrip(_CLOSING + ">" * any(map(str.isalnum, word)))
    return body, word[len(body) :]


def _is_latin(text: str) -> bool:
    letters = (c for c in text if c.isalnum() and not c.isascii())
    return all(unicodedata.name(c, "").startswith(("LATIN", "MODIFIER")) for c in letters)


def is_readable(word: str) -> bool:
    """The voice reads English, so letters must be Latin, or single Greek ones used as signs."""
    body = _parts(word)[0]
    return _is_latin(_SIGN.sub("", body)) and not re.search("[α-ω]{2}", body)


def _mark(marks: str) -> str:
    return next((m for m in "?!.;:," if m in marks), "," if set(marks) & set("—–|") else "")


def spell(word: str, before: str = "", after: str = "") -> tuple[str, str]:
    """`**$5**,` -> (`5 dollars`, `,`). Either may be empty; a comma and a space within is a pause.

    `before` and `after` are the written words around it in its phrase.
    """
    body, marks = _parts(word)
    if not is_readable(word):
        return "", _mark(marks)
    previous, previous_marks = _parts(before)
    before, after = previous + previous_marks.strip("*_`"), _parts(after)[0]
    if word in _BETWEEN_NUMBERS and previous[-1:].isdigit() and re.match(r"\W?\d", after):
        return _BETWEEN_NUMBERS[word], ""
    if not body.strip("-") or (not body.strip(">") and not previous):  # a dash, bullet or quotation
        return "", _mark(marks or "—" * bool(body and previous))
    dotted = marks.startswith(".") and not marks.startswith("..")
    measure = say_measure(body, before)
    if short := (measure, True) if measure else expand(body, dotted, before, after):
        said, may_end = short
        goes_on = after[:1].islower() if measure and "." not in body else not opens_sentence(after)
        is_own_dot = dotted and (goes_on or not may_end or bool(_mark(marks[1:])))
        return said, _mark(marks[is_own_dot:])
    if month_named(before) and re.match(r"\d\d?(?!\d)", body) and after[:1].isdigit():
        marks = marks.removeprefix(",")  # March 5, 2024 is said in one breath
    if body == "A" and before[-1:].isalpha() and not after[:1].isupper():
        return "eh", _mark(marks)  # the letter, which espeak-ng would take for the article
    if body in ("IT", "US") and any(len(w) > 2 and w.isupper() for w in (previous, after)):
        return body.lower(), _mark(marks)  # shouted, and no initials
    said = say_address(body) or say_numbers(body, Around(before, "" if _mark(marks) else after))
    said = _PRODUCT.sub(" times ", said)
    said = _INNER_PAUSE.sub(", ", _SIGN.sub(lambda sign: _SIGNS[sign[0]], said))
    said = " ".join("".join(c if c.isalnum() or c in _KEPT_SIGNS else " " for c in said).split())
    return said if said.strip("'-., ") else "", _mark(marks)


def spell_all(words: Sequence[str]) -> list[tuple[str, str]]:
    if "=" in words:  # a sum, so a hyphen is no range
        words = ["−" if word == "-" and index else word for index, word in enumerate(words)]
    spelled = list(map(spell, words, ["", *words], [*words[1:], ""], strict=False))
    text = " ".join(words)
    for number in _TELEPHONE.finditer(text):
        for index, group in enumerate(number[0].split(), text.count(" ", 0, number.start())):
            goes_on = index < text.count(" ", 0, number.end())
            spelled[index] = " ".join(group), "," if goes_on else spelled[index][1]
    return spelled
