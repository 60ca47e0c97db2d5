import json

import numpy as np
import pytest
from conftest import clip, silence

import duologue
from duologue import DuologueError, write_audio
from duologue.audio.io import find_audio
from duologue.audio.samples import level_db
from duologue.cli import main
from duologue.evaluate.barge_in import evaluate_barge_in
from duologue.evaluate.bench_listener import bench_listener


@pytest.fixture(scope="module")
def listener():
    return duologue.load_listener()


@pytest.fixture(scope="module")
def playback(voice):
    text = "The morning train was late again, so we walked to the market and bought fresh bread."
    return clip(voice.speak(text).audio, 0, 4)


def test_events_do_not_depend_on_the_chunks(listener, example):
    mic = clip(example, 0, 4)
    with listener.session() as ears:
        events = ears.feed(mic)
    assert [event.type for event in events] == ["speech_started", "turn_ended"]
    assert 0.6 < events[0].time < 1.1
    assert 1.8 < events[1].time < 2.8
    with listener.session() as ears:
        assert [e for chunk in np.array_split(mic, 77) for e in ears.feed(chunk)] == events
        with pytest.raises(DuologueError, match="same time"):
            ears.feed(mic, mic[1:])
    with pytest.raises(DuologueError, match="closed"):
        ears.feed(mic)


def test_it_reports_speech_over_playback(listener, playback, example):
    with listener.session() as ears:
        assert ears.feed(silence(4), playback) == []
        events = ears.feed(clip(example, 0, 4), playback)
    (interrupted,) = (event for event in events if event.type == "interrupted")
    assert 4.6 < interrupted.time < 5.2


@pytest.mark.parametrize(("loudest_db", "is_heard"), [(-66, False), (-45, True)])
def test_a_cancellers_residue_is_silence_and_a_quiet_voice_is_not(
    listener, playback, example, loudest_db, is_heard
):
    mic = clip(example, 0, 4)
    mic = mic * 10 ** ((loudest_db - level_db(mic.reshape(-1, 1920)).max()) / 20)
    with listener.session() as ears:
        assert bool(ears.feed(mic, playback)) == is_heard


def test_real_words_stop_it_and_real_noise_does_not(voice, listener, real_data):
    words = {p.name: duologue.read_audio(p) for p in find_audio(real_data / "words")[::20]}
    noises = [duologue.read_audio(real_data / "noise" / "running_tap.opus")]
    report = evaluate_barge_in(
        voice, listener, ["The shop on the corner opens at nine."], words, noises, 0,
        conditions=("clean", "noise"), stoppers=("irq", "listener"),
    )  # fmt: skip
    assert min(row["F1"] for row in report.rows) >= 85


def test_eval_barge_in(tmp_path, example, playback, capsys):
    user = clip(example, 6.8, 8.8)
    write_audio(tmp_path / "words/sorry.wav", user[:24_000])
    write_audio(tmp_path / "hums/hiss.wav", np.random.default_rng(0).normal(0, 0.01, 9000))
    write_audio(tmp_path / "real/take.wav", np.stack([playback, np.append(silence(2), user)], 1))
    (tmp_path / "real/index.jsonl").write_text(
        '{"path": "take.wav", "onset": 2.2, "takes_floor": true}'
    )
    (tmp_path / "text.txt").write_text("The shop on the corner opens at nine.")
    command = (
        "eval barge-in {0}/text.txt --words {0}/words --noises {0}/hums --backchannels {0}/hums "
        "--overlaps {0}/real --conditions clean echo --plot {0}/plot.png --output {0}/out.json"
    )
    arguments = [part.format(tmp_path) for part in command.split()]
    assert main(arguments) == 0
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    f1 = {(row["stopped by"], row["condition"]): row["F1"] for row in rows if "F1" in row}
    assert f1["listener", "clean"] == f1["voice's IRQ", "clean"] == f1["Silero", "clean"] == 100
    assert f1["Silero", "echo"] < 70
    assert ("WebRTC, Silero", "echo") in f1
    hissed = {row["stopped by"]: row["clean %"] for row in rows if "backchannels" in row}
    assert (hissed["listener"], hissed["voice's IRQ"], hissed["WebRTC, Silero"]) == (0, 0, None)
    assert 0 < rows[-1]["listener s"] < 1
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    (tmp_path / "real/index.jsonl").write_text('\n{"path": "take.wav"}')
    assert main(arguments) == 1
    assert "index.jsonl, line 2" in capsys.readouterr().err


def test_the_benchmark_feeds_it_in_real_time(listener, example):
    (row,) = bench_listener(listener, clip(example, 0, 0.8)).rows
    assert row["seconds"] == 0.4
    assert row["of one core %"] > 0


def test_eval_turn_ends(tmp_path, example):
    paused = np.concatenate([clip(example, 0, 1), silence(0.6), clip(example, 1, 2.2)])
    write_audio(tmp_path / "speech/paused.wav", paused)
    assert main(["eval", "turn-ends", f"{tmp_path}/speech", "--output", f"{tmp_path}/o.json"]) == 0
    rows = json.loads((tmp_path / "o.json").read_text())["rows"]
    assert {row["rule"] for row in rows} == {"listener", "listener and words", "timeout"}
    shortest, *_, longest = (row for row in rows if row["rule"] == "timeout")
    assert (shortest["taken as ends %"], longest["taken as ends %"]) == (100, 0)
    assert longest["end of a sentence s"] == pytest.approx(0.88, abs=0.15)
