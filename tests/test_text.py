import pytest
from hypothesis import given
from hypothesis import strategies as st

from duologue.text.phrases import MAX_CHARACTERS, PhraseCutter, cut_phrases
from duologue.text.pronounce import pronounce
from duologue.text.spelling import spell, spell_all


@pytest.mark.parametrize(
    ("word", "said"),
    [
        ("**Paris**,", ("Paris", ",")),
        ("“Really?”", ("Really", "?")),
        ("isn’t", ("isn't", "")),
        ("$1", ("1 dollar", "")),
        ("£5.20.", ("5 pounds 20", ".")),
        ("Dr.", ("doctor", "")),
        ("U.S.,", ("U.S.", ",")),
        ("20°C", ("20 degrees Celsius", "")),
        ("😀", ("", "")),
        ("-", ("", "")),
    ],
)
def test_spelling(word, said):
    assert spell(word) == said


def test_the_currency_follows_a_scale():
    said = [text for text, _ in spell_all(["$2.25", "billion,", "$1,250.5"])]
    assert said == ["2.25", "billion dollars", "1,250.5 dollars"]


def test_phrases_end_with_sentences_and_the_first_may_end_at_a_clause():
    text = "Well, Dr. Lee paid 3.50, twice. Really?\nA list\n- item"
    rest = [["Really?"], ["A", "list"], ["-", "item"]]
    assert cut_phrases(text) == [["Well,", "Dr.", "Lee", "paid", "3.50,", "twice."], *rest]
    assert PhraseCutter(early_start=True).feed(text)[:2] == [
        ["Well,"],
        ["Dr.", "Lee", "paid", "3.50,", "twice."],
    ]


@given(st.lists(st.text("ab ,.\n", max_size=200), max_size=6))
def test_cutting_keeps_every_character_and_bounds_every_phrase(pieces):
    cutter = PhraseCutter()
    phrases = [phrase for piece in pieces for phrase in cutter.feed(piece)] + cutter.finish()
    assert "".join(word for phrase in phrases for word in phrase) == "".join(
        "".join(pieces).split()
    )
    assert all(0 < len(" ".join(phrase)) <= MAX_CHARACTERS for phrase in phrases)


def test_words_keep_their_own_phonemes_where_they_run_together():
    phrase = pronounce(["Out", "of", "the", "😀", "way,", "42!"])
    assert phrase.words == ("Out", "of", "the", "way,", "42!")
    assert [phrase.phonemes[a:b] for a, b in phrase.spans][1:] == [
        "əv",
        "ðə",
        "wˈeɪ",
        "fˈɔːti tˈuː",
    ]


@given(st.text(max_size=40))
def test_any_text_has_ordered_spans_or_nothing_to_say(text):
    if phrase := pronounce(text.split()):
        edges = [edge for span in phrase.spans for edge in span]
        assert edges == sorted(edges)
        assert len(phrase.spans) == len(phrase.words)
        assert 0 < edges[0] <= edges[-1] < len(phrase.phonemes)
