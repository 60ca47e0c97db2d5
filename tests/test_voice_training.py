from dataclasses import replace

import numpy as np
import pytest
import torch

import duologue
from duologue import stored
from duologue.audio.samples import level_db
from duologue.checkpoints.own import save_checkpoint
from duologue.data.shards import pack_text, unpack_text, write_shard
from duologue.data.speakers import load_speakers
from duologue.data.teacher import Teacher, shifted
from duologue.models.listener import INTERRUPTING, Listener
from duologue.runtime.together import run_alone
from duologue.runtime.voice import Utterance
from duologue.text.pronounce import pronounce
from duologue.train import voice as training
from duologue.train.loop import train
from duologue.train.recipe import load_recipe
from duologue.train.replay import replayed

SMALL = "{ width = 32, layers = 1, heads = 2, hidden = 32 }"
QUICK = ["batch_frames=96", "learning_rate=1e-2", "warmup_steps=1", "bfloat16=false"]
QUICK += ["validation_batches=0"]
SIZES = [f"voice.{part}={SMALL}" for part in ("text", "temporal", "depth")]


def utterances(count, code, frames):
    """A speaker who holds one code, at a pace of their own."""
    seconds = np.full(4, frames * 0.02, np.float32)
    same = {"phonemes": pack_text("^ə.$"), "seconds": seconds}
    codes = np.full((frames, 8), code, np.int16)
    return [same | {"text": pack_text(str(n)), "codes": codes} for n in range(count)]


def loud_scenes(rng, clips, count, frames, delay_seconds):
    """Any sound interrupts."""
    loud = rng.random((count, frames // 8)).repeat(8, 1) < 0.4
    audio = np.zeros((count, 2, frames * 1920), np.float32)
    audio[:, 0] = rng.normal(0, 0.1, audio[:, 0].shape) * loud.repeat(1920, 1)
    labels = np.zeros((count, frames, 4), np.int64)
    labels[..., INTERRUPTING] = loud
    return audio, labels


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("voices")
    write_shard(folder / "codes/quick/0.shard", utterances(10, 5, 8))
    write_shard(folder / "codes/slow/0.shard", utterances(30, 900, 16))
    recipe = load_recipe("voice", [*QUICK, *SIZES, "steps=40"])
    train(training.VoiceTask(recipe, folder, None, None), recipe, folder / "mouth")
    torch.manual_seed(0)
    ears = load_recipe("listener", [f"listener.transformer={SMALL}"]).listener
    save_checkpoint(folder / "ears", Listener(ears))
    return folder


def test_a_text_is_held_out_for_every_speaker(folder):
    learned, held_out = load_speakers(folder / "codes")
    assert {name: len(records) for name, records in learned.items()} == {"slow": 29, "quick": 9}
    assert [r["text"].tobytes() for records in held_out.values() for r in records] == [b"0"] * 2


def test_a_replay_is_the_voices_own_reading(folder):
    voice = duologue.load_voice(folder / "mouth", voice="quick")
    short, long = replayed(voice, ["Uh.", "😀", "Uh, uh, uh."])
    assert len(short["codes"]) < len(long["codes"])
    for record in (short, long):
        assert record["seconds"].sum() == pytest.approx(0.08 * len(record["codes"]))
        assert len(record["seconds"]) == len(unpack_text(record["phonemes"]))
    assert np.median(short["codes"]) == 5


def test_the_bfloat16_vocoder_is_pipers():
    teachers = [Teacher(bfloat16=bfloat16) for bfloat16 in (False, True)]
    (plain, seconds), (quick, same) = (teacher.say("^hˈaɪ.$", noise=0) for teacher in teachers)
    assert np.array_equal(seconds, same)
    assert level_db(quick - plain) < level_db(plain) - 25


def test_a_shifted_copy_moves_its_sound_and_its_times_alike():
    record = {"audio": np.r_[1, np.zeros(5759)], "seconds": np.array([0.04, 0.1, 0.1])}
    copy = shifted(record, 0.5)
    assert (copy["audio"].argmax(), len(copy["audio"])) == (960, 5760)
    assert copy["seconds"] == pytest.approx([0.08, 0.1, 0.06])


def test_the_prompt_decides_who_speaks(folder):
    voice = duologue.load_voice(folder / "mouth")
    assert voice.voices == ("slow", "quick")
    default, slow, quick = (voice.speak("Uh.", voice=name).audio for name in (None, *voice.voices))
    assert np.array_equal(default, slow)
    assert len(slow) > 1.4 * len(quick)


@pytest.mark.parametrize(
    ("fusion", "frozen", "learning"),
    [
        ("early", '["encoder"]', {"fusion", "lm"}),
        ("middle", "[]", {"fusion", "lm", "listener"}),
        ("late", '["encoder", "backbone"]', {"fusion"}),
    ],
)
def test_every_fusion_learns_irq_and_frozen_parts_stay(
    folder, monkeypatch, fusion, frozen, learning
):
    monkeypatch.setattr(training, "load_clips", lambda *_: (None, None))
    monkeypatch.setattr(training, "make_scenes", loud_scenes)
    monkeypatch.setattr(training, "_SCENE_FRAMES", 48)
    changes = [f"voice.fusion={fusion}", "voice.head_votes=false", f"frozen={frozen}", "steps=70"]
    changes += ["optimizer=adamw", "learning_rate=3e-3", "rates.lm.head=0.03", "rates.fusion=0.03"]
    recipe = load_recipe("voice-listening", [*QUICK, *changes])
    task = training.VoiceTask(recipe, folder, str(folder / "mouth"), str(folder / "ears"))
    save_checkpoint(folder / "before", task.model)
    train(task, recipe, folder / fusion)
    before, after = (
        stored.read(folder / name / "model.safetensors", "checkpoint")[0]
        for name in ("before", fusion)
    )
    changed = {name.split(".")[0] for name in after if (before[name] != after[name]).any()}
    assert changed & {"fusion", "lm", "listener"} == learning

    voice = duologue.load_voice(folder / fusion)
    assert voice.model.config.fusion == fusion
    chances = []
    for level in (0, 0.1):
        sounds = np.zeros((2, 4, 1920), np.float32)
        sounds[0] = np.random.default_rng(0).normal(0, level, (4, 1920))
        heard = run_alone(voice.listener.session().hear(sounds))
        utterance = Utterance(voice, np.random.default_rng(0))
        utterance.phrases.append(pronounce(["Uh."]))
        run_alone(utterance.step(heard.features[:, -1:]))
        chances += utterance.irq_probabilities
    assert chances[1] > 3 * chances[0]


def test_the_papers_configuration_takes_a_step(folder, monkeypatch):
    monkeypatch.setattr(training, "load_clips", lambda *_: (None, None))
    monkeypatch.setattr(training, "make_scenes", loud_scenes)
    recipe = replace(load_recipe("lslm-106m"), batch_frames=16)
    task = training.VoiceTask(recipe, folder, None, str(folder / "ears"))
    backbone = task.model.lm.temporal.config
    assert (backbone.layers, backbone.heads, backbone.width, backbone.hidden) == (12, 12, 768, 3072)
    assert sum(p.numel() for p in task.model.parameters()) == pytest.approx(106e6, rel=0.01)
    batch = task.batch(0, False)
    (before := task.losses(batch)["loss"]).backward()
    torch.optim.SGD(task.model.parameters(), 1e-3).step()
    with torch.no_grad():
        assert task.losses(batch)["loss"] < before
