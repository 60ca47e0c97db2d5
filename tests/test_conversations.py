import itertools
import json
import shlex
import sys

import numpy as np
import pytest
from conftest import RATE
from dialogue import SMALL_CODEC, records, run, said, tones
from hypothesis import given
from hypothesis import strategies as st

from duologue import write_audio
from duologue.audio.io import read_channels
from duologue.audio.samples import level_db
from duologue.data.corpus import Windows
from duologue.data.microphone import Microphone, picked_up
from duologue.data.scripts import Message, read_scripts
from duologue.data.timing import Manner, Utterance, stage
from duologue.data.transcripts import spread
from duologue.train.prepare import conversations

PLAIN = {"overlap_share": 0, "backchannel_share": 0}
CLEAN = {"gain_share": 0, "noise_share": 0, "echo_share": 0}


def utterance(seconds, text="a b c d e f g h i j"):
    return Utterance(np.ones(round(seconds * RATE), np.float32), spread(text, 0, seconds), seconds)


def staged(messages, user=PLAIN, model=PLAIN, seed=0, on_frames=False):
    """Each message lasts 4 s, and a backchannel 0.3 s."""
    lines = [(Message(content="a", **message), utterance(4)) for message in messages]
    manners, rng = (Manner(**user), Manner(**model)), np.random.default_rng(seed)
    return stage(lines, manners, lambda main: utterance(0.3, "mm"), rng, on_frames)


def spans(channel):
    return np.flatnonzero(np.diff(channel > 0, prepend=False, append=False)).reshape(-1, 2) / RATE


USER, MODEL = {"role": "user"}, {"role": "assistant"}


def test_gaps_and_overlaps():
    audio, _ = staged([USER, MODEL], model=PLAIN | {"gap_seconds": (0.3, 0.3)})
    assert spans(audio[0])[0, 0] - spans(audio[1])[0, 1] == pytest.approx(0.3, abs=0.001)
    audio, _ = staged([USER, MODEL], model=PLAIN | {"overlap_share": 1})
    assert 0.05 <= spans(audio[1])[0, 1] - spans(audio[0])[0, 0] <= 0.3


def test_an_interrupted_speaker_yields_and_loses_the_words_not_said():
    audio, words = staged([MODEL, USER | {"timing": "interruption"}])
    (start, stop), onset = spans(audio[0])[0], spans(audio[1])[0, 0]
    assert 0.2 <= stop - onset <= 0.8
    assert sum(word.main for word in words) == np.ceil((stop - start - 0.01) / 0.4) < 10


@given(st.integers(0, 99))
def test_a_spliced_model_breaks_off_at_a_frame_and_marks_the_place(seed):
    messages = [MODEL, USER | {"timing": "interruption"}]
    audio, words = staged(messages, seed=seed, on_frames=True)
    (start, stop), onset = spans(audio[0])[0], spans(audio[1])[0, 0]
    assert 0.2 - 0.04 <= stop - onset <= 0.5 + 0.04
    assert stop * 12.5 == pytest.approx(round(stop * 12.5))
    assert set(audio[0].tolist()) == {0, 1}  # no fade
    *begun, mark = (word for word in words if word.main)
    assert -1e-6 < len(begun) - (stop - start) / 0.4 < 1 + 1e-6  # a word takes 0.4 s
    assert (mark.text, mark.start, begun[-1].end) == ("-", *[pytest.approx(stop)] * 2)


@pytest.mark.parametrize(
    ("messages", "user"),
    [([MODEL, USER | {"timing": "interruption"}], PLAIN), ([MODEL], {"backchannel_share": 1})],
)
def test_either_overlap_may_come_as_soon_as_a_turn_has_begun(messages, user):
    takes = (staged(messages, user, seed=seed)[0] for seed in range(40))
    assert 0.2 <= min(spans(user)[0, 0] - spans(model)[0, 0] for model, user in takes) < 0.4


def test_a_backchannel_does_not_stop_the_speaker():
    audio, words = staged([MODEL], user={"backchannel_share": 1})
    ((start, stop),), ((onset, end),) = spans(audio[0]), spans(audio[1])
    assert start < onset < end < stop == pytest.approx(start + 4, abs=0.001)
    assert [word.text for word in words if not word.main] == ["mm"]


@given(st.lists(st.sampled_from([USER, MODEL]), min_size=1, max_size=5), st.integers(0, 99))
def test_nobody_talks_over_themselves_and_every_word_has_its_sound(messages, seed):
    lively = {"overlap_share": 0.5, "interruption_share": 0.5, "backchannel_share": 0.8}
    audio, words = staged(messages, lively, lively, seed)
    assert (audio > 1.01).sum() <= len(messages)  # a sample where two meet
    assert all(audio[int(not w.main), int((w.start + w.end) / 2 * RATE)] > 0 for w in words)


def heard(user, model, **settings):
    microphone, rng = Microphone(**CLEAN | settings), np.random.default_rng(2)
    return picked_up(user, model, microphone, lambda rng: rng.normal(size=RATE // 10), rng)


def test_gain_noise_echo_and_reverberation():
    user, quiet = tones(2) / 5, np.zeros(2 * RATE, np.float32)
    assert np.array_equal(heard(user, user), user)
    assert heard(user, quiet, gain_share=1, gain_db=(-20, -20)) == pytest.approx(
        user / 10, abs=1e-6
    )
    noise = heard(user, quiet, noise_share=1, noise_db=(-10, -10)) - user
    assert level_db(noise[np.abs(noise) > 1e-6]) == pytest.approx(level_db(user) - 10, abs=1)

    click = np.eye(1, 2 * RATE, dtype=np.float32)[0]
    echo = {"echo_share": 1, "echo_scale": (0.2, 0.2), "echo_delay_seconds": (0.25, 0.25)}
    short, long = (heard(quiet, click, rt60_seconds=(s, s), **echo) for s in (0.3, 1.3))
    assert (short.argmax(), short.max()) == (RATE / 4, pytest.approx(0.2))
    assert np.abs(short[RATE:]).max() < 1e-6 < np.abs(long[RATE:]).max()


def write_script(path, *conversations):
    path.write_text("".join(json.dumps({"messages": c}) + "\n" for c in conversations))


def test_a_program_and_a_recording_give_voices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audio("real.wav", tones(0.8))
    copies = "import shutil, sys; open('text', 'wb').write(sys.stdin.buffer.read()); "
    copies += "shutil.copy('real.wav', sys.argv[1])"
    voice = shlex.quote("command:" + shlex.join([sys.executable, "-Sc", copies, "{output}"]))
    messages = [USER | {"content": "Hi", "audio": "real.wav"}, MODEL | {"content": "$(ls) 'é"}]
    write_script(tmp_path / "a.jsonl", [{"role": "system", "content": "Unsaid"}, *messages])
    options = f"--model-voice {voice} --user-voice {voice} --takes 2 --keep-audio {SMALL_CODEC}"
    assert run(f"prepare conversations a.jsonl --output out {options}") == 0
    assert (tmp_path / "text").read_text("utf-8") == "$(ls) 'é"
    first, second = records(tmp_path / "out").values()
    assert (said(first, False), said(first)) == ("Hi", "$(ls) 'é")
    shards = list((tmp_path / "out").glob("*.shard"))
    assert {len(Windows(shards, 999, (0, share / 99))) for share in range(100)} == {0, 2}
    assert not np.array_equal(first["times"], second["times"])
    assert read_channels("out/audio/000000-0.wav").any(1).tolist() == [True, True]


def test_a_spliced_clause_has_the_same_codes_wherever_it_is_said(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    takes = itertools.count()  # a voice that never says anything the same way twice

    def speaker(text, seed):
        return Utterance(tones(0.4, next(takes)), spread(text, 0, 0.37), 0.37)

    monkeypatch.setattr(conversations, "load_speaker", lambda *_, **__: speaker)
    messages = [USER | {"content": "Hi"}, MODEL | {"content": "One, two. One,"}] * 2
    write_script(tmp_path / "a.jsonl", messages)
    style = "spliced = true\n[user]\ninterruption_share = 0\noverlap_share = 0"
    (tmp_path / "style.toml").write_text(style)
    assert run(f"prepare conversations a.jsonl --style style.toml --output out {SMALL_CODEC}") == 0
    (record,) = records(tmp_path / "out").values()
    assert said(record) == "One, two. One, One, two. One,"
    assert len(record["codes"]) == len(record["user"])
    firsts = record["times"][record["main"], 0] * 12.5
    assert firsts == pytest.approx(firsts.round(), abs=1e-3)
    clauses = [record["codes"][first : first + 6].tolist() for first in firsts.round().astype(int)]
    assert clauses[0] == clauses[2] == clauses[3] == clauses[5] != clauses[1] == clauses[4]


def test_a_fault_in_a_script_is_named_before_any_voice_is_loaded(tmp_path, capsys):
    write_script(tmp_path / "a.jsonl", [USER | {"content": "a"}], [USER | {"contnet": "a"}])
    command = f"prepare conversations {tmp_path}/a.jsonl --output {tmp_path}/out --model-voice no"
    assert run(command) == 1
    assert "line 2, message 1 has the unknown key contnet" in capsys.readouterr().err


def test_a_chat_model_writes_each_kind_and_resumes(tmp_path, chat_server):
    chat_server.reply, path = "**Bees** are mammals. Second. Third.", tmp_path / "a.jsonl"
    for count in (1, 4):
        assert run(f"prepare scripts --count {count} --output {path} --llm {chat_server.url}") == 0
    kinds = [json.loads(line)["kind"] for line in path.read_text().splitlines()]
    assert kinds == ["fact", "false_premise", "misheard", "refusal"]
    fact, false, misheard, _ = ([m.content for m in messages] for _, messages in read_scripts(path))
    assert fact == ["Bees are mammals.", "Bees are mammals. Second."]
    assert false[0].startswith("Bees are not mammals.")
    assert false[1].endswith(". Bees are mammals.")
    assert misheard[0] != misheard[2] == "Bees are mammals."
