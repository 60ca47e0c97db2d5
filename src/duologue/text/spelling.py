"""How one written word is said, and the punctuation that it ends with."""

import re
import unicodedata
from collections.abc import Sequence

_ABBREVIATIONS = {
    "mr.": "mister", "mrs.": "missus", "ms.": "miz", "dr.": "doctor", "prof.": "professor",
    "st.": "saint", "mt.": "mount", "jr.": "junior", "sr.": "senior", "vs.": "versus",
    "e.g.": "for example", "i.e.": "that is", "approx.": "approximately",
    "km": "kilometers", "kg": "kilograms", "cm": "centimeters", "mph": "miles per hour",
}  # fmt: skip
_CURRENCIES = {"$": "dollar", "£": "pound", "€": "euro"}
_SIGNS = {"°C": " degrees Celsius", "°F": " degrees Fahrenheit", "°": " degrees", "−": "-"}
_MONEY = re.compile(r"([$£€])(\d+(?:,\d{3})*)(?:\.(\d+))?")
_SCALES = ("thousand", "million", "billion", "trillion")
_ENDING = re.compile(r"[.,;:!?…—–\"')\]*_`]*$")
_INITIALS = re.compile(r"(?:[A-Za-z]\.){2,}|[A-HJ-Z]\.")
_KEPT_SIGNS = "'-.,:/%&+=@$£€×÷"


def _money(match: re.Match[str]) -> str:
    sign, whole, decimals = match.groups("")
    unit = _CURRENCIES[sign]
    if len(decimals) not in (0, 2):
        return f"{whole}.{decimals} {unit}s"
    cents = f" {int(decimals)}" if decimals.strip("0") else ""
    return f"{whole} {unit}{'' if whole == '1' else 's'}{cents}"


def spell_all(words: Sequence[str]) -> list[tuple[str, str]]:
    """`spell`, for words whose neighbours matter: "$5 million" is five million dollars."""
    spelled = [spell(word) for word in words]
    for index, (word, (scale, mark)) in enumerate(zip(words, spelled[1:], strict=False)):
        if scale.lower() in _SCALES and (money := _MONEY.search(word)) and not spelled[index][1]:
            spelled[index] = money[0][1:], ""
            spelled[index + 1] = f"{scale} {_CURRENCIES[money[1]]}s", mark
    return spelled


def is_readable(word: str) -> bool:
    """The voice reads English, so letters must be Latin."""
    letters = (c for c in unicodedata.normalize("NFKC", word) if c.isalpha())
    return all(unicodedata.name(c, "").startswith(("LATIN", "MODIFIER")) for c in letters)


def spell(word: str) -> tuple[str, str]:
    """`**$5**,` -> (`5 dollars`, `,`). Markup and emoji are silent; the mark may be empty."""
    word = unicodedata.normalize("NFKC", word).replace("’", "'").replace("⁄", "/")
    word = re.sub("[“”‘«»]", '"', word).lstrip("\"'([*_`#>")
    ending = _ENDING.search(word)
    assert ending is not None  # the pattern matches the empty string
    body, marks = word[: ending.start()], ending.group()
    dotted = body + marks[:1]
    if dotted.lower() in _ABBREVIATIONS or _INITIALS.fullmatch(dotted):
        body, marks = dotted, marks[1:]
    body = _MONEY.sub(_money, _ABBREVIATIONS.get(body.lower(), body))
    for sign, said in _SIGNS.items():
        body = body.replace(sign, said)
    body = "".join(c if c.isalnum() or c in _KEPT_SIGNS else " " for c in body).strip()
    if not is_readable(body) or not body.strip("'-.,: "):
        body = ""
    mark = next((m for m in "?!.;:," if m in marks), "," if set(marks) & set("—–") else "")
    return body, mark
