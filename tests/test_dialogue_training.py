"""Runs of a few steps, on a corpus of tones through a very small codec."""

import json
import shlex
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from conftest import SAMPLES
from dialogue import SMALL_CODEC, SMALL_MODEL, records, run, said, tones, write_recording
from family import upstream_model, upstream_tokens
from torch.testing import assert_close

import duologue
from duologue import stored
from duologue.audio.io import read_channels
from duologue.checkpoints.kyutai import KyutaiCheckpoint
from duologue.checkpoints.kyutai_writing import write_weights
from duologue.runtime.results import joined
from duologue.train.dialogue.data import Corpus
from duologue.train.dialogue.task import DialogueTask
from duologue.train.recipe import load_recipe

WORDS = [("good", 0.24), ("day", 0.72), ("hi", 1.28, False), ("bye", 1.92)]
USER_CODES = np.random.default_rng(0).integers(16, size=(20, 2))
LISTENS = "--set hearing_weight=1 --set user_mask_share=0.2 --set eagerness=2"
LEARNS = "--steps 120 --set batch_rows=1 --set learning_rate=0.01 --set save_every=999"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It holds shards of one call, of one mono recording and of text, and a run on the call."""
    home = tmp_path_factory.mktemp("dialogue")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("DUOLOGUE_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))
        call = np.pad([tones(2.4, 1), tones(2.4, 2)], [(0, 0), (0, 20 * 1920)])
        write_recording(home / "wav/call/a.wav", call, WORDS)
        write_recording(home / "wav/mono/b.wav", tones(2))
        (home / "text.txt").write_text("good day to you\n" * 40)
        for name in ("call", "mono"):
            assert run(f"prepare wav/{name} --output {name} {SMALL_CODEC}") == 0
        assert run("prepare text text.txt --output text") == 0
        assert train("base", "--steps 4 --set user_weight=0") == 0
        yield home


pytestmark = pytest.mark.usefixtures("home")


def train(output, options="", recipe="tiny", data="call"):
    return run(f"train {recipe} --data {data} --output {output} {SMALL_MODEL} {options}")


def weights(folder, name="model"):
    return safetensors.torch.load_file(f"{folder}/{name}.safetensors")


def greedy(source, **options):
    with duologue.load_lm(source, **{"bits": 32} | options).session(temperature=0) as session:
        return [frame.tolist() for frame in map(session.step, USER_CODES) if frame is not None]


def task_of(changes=(), start=None, data="call"):
    recipe = load_recipe("tiny", ["model.codebooks=2", "vocabulary=330", *changes])
    return DialogueTask(recipe, Corpus(recipe, Path(data), Path("text")), start)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("model", "--text text --set text_share=0.5 --set model.tied=true --set depth_share=0.5"),
        ("model", f"{LISTENS} --set model.tied=true --set model.plain_heads=true"),
        ("lora", "--start-from base --set lora.rank=2"),
    ],
)
def test_the_same_command_resumes_to_the_same_weights(file, options, tmp_path):
    options += " --set decay_share=0"
    for output, steps in (("whole", 4), ("broken", 1), ("broken", 4)):
        assert train(shlex.quote(str(tmp_path / output)), f"--steps {steps} {options}") == 0
    broken, whole = (weights(tmp_path / output, file) for output in ("broken", "whole"))
    assert_close(broken, whole, atol=0, rtol=0)
    assert ("linears.0.weight" in whole) == ("plain_heads" in options)


def test_text_batches_have_their_own_optimiser_state(home):
    assert train("mixed", "--steps 2 --text text --set text_share=0.5") == 0
    state = {}
    for path in (home / "mixed/state-2").glob("*.safetensors"):
        state |= safetensors.torch.load_file(path)
    audio, text = (state[f"optimizer/{name}/head.weight/exp_avg"] for name in ("audio", "text"))
    assert not torch.allclose(audio, text)
    assert not [name for name in state if name.startswith("optimizer/text/depth")]
    assert "text_only" in (home / "mixed/log.jsonl").read_text()


def test_a_llama_start_keeps_its_predictions_whatever_it_hears(home):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=300, hidden_size=32, intermediate_size=40, num_hidden_layers=1, bos_token_id=1,
        num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2,
    )  # fmt: skip
    oracle = transformers.LlamaForCausalLM(config).requires_grad_(False)
    oracle.save_pretrained("llama")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train(["text.txt"], show_progress=False)
    tokenizer.save("llama/tokenizer.json")
    (home / "llama/tokenizer_config.json").write_text("{}")
    model, size = task_of(start="llama").model, tokenizer.get_vocab_size()
    ids = tokenizer.encode(" good day to you").ids
    inputs = torch.randint(16, (1, 1 + len(ids), 5))
    inputs[0, :, 0] = torch.tensor([size, *ids]) + 4
    expected = oracle(torch.tensor([[1, *ids]])).logits[..., :size]
    assert_close(model.head(model(inputs)[0])[..., 4:], expected, atol=1e-4, rtol=0)

    assert train("from-llama", "--steps 1 --start-from llama") == 0
    assert run("export from-llama --output llama-out --float32") == 0
    config = json.loads((home / "llama-out/config.json").read_text())
    assert greedy("llama-out") == greedy("from-llama")
    assert (config["kv_repeat"], config["tokenizer_name"]) == (2, "tokenizer.json")


def test_a_new_language_brings_a_tokenizer_and_keeps_the_rest(home):
    write_recording(home / "wav/greek/a.wav", tones(2), [("καλημέρα", 0.2), ("good", 1.2)])
    assert run(f"prepare wav/greek --output greek {SMALL_CODEC}") == 0
    options = "--steps 1 --start-from base --set tokenizer=new --set learning_rate=1e-9"
    assert train("in-greek", options, data="greek") == 0
    old, new = (KyutaiCheckpoint(name).tokenizer for name in ("base", "in-greek"))
    assert len(new.encode("καλημέρα")) < 3 < len(old.encode("καλημέρα"))
    before, after = weights("base"), weights("in-greek")
    rows = (
        before["text_emb.weight"][old.encode("good")],
        after["text_emb.weight"][new.encode("good")],
    )
    assert_close(*rows)
    assert_close(before["emb.0.weight"], after["emb.0.weight"])


def test_a_recogniser_learns_its_words_and_their_times():
    assert train("stt", f"{LEARNS} --set text_delay_seconds=0.4") == 0
    words = duologue.load_recognizer("stt").transcribe(tones(2.4, 1))
    assert joined(words) == "good day bye"
    assert [word.start for word in words] == pytest.approx([0.24, 0.72, 1.92])


def test_a_two_channel_tts_makes_conversations_to_train_on(home):
    options = f"{LEARNS} --set text_delay_seconds=-0.4 --set user=required --set semantic_weight=1"
    assert train("duet", options) == 0
    turns = [("assistant", "good day"), ("user", "hi"), ("assistant", "bye")]
    messages = [{"role": role, "content": content} for role, content in turns]
    (home / "a.jsonl").write_text(json.dumps({"messages": messages}))
    (home / "clean.toml").write_text("[microphone]\ngain_share=0\nnoise_share=0\necho_share=0")
    voicing = f"--two-channel-tts duet --style clean.toml --keep-audio {SMALL_CODEC}"
    assert run(f"prepare conversations a.jsonl --output made {voicing}") == 0
    (made,), (call,) = (records(home / name).values() for name in ("made", "call"))
    assert (said(made), said(made, False)) == ("good day bye", "hi")
    assert made["times"][:, 0] == pytest.approx(call["times"][:, 0], abs=0.08)
    codec = duologue.load_codec(SAMPLES / "v1-codec", codebooks=2, bits=32)
    for side, field in zip(
        read_channels("made/audio/000000-0.wav"), ("codes", "user"), strict=True
    ):
        learned = codec.decode(call[field].T)[: 25 * 1920]
        assert np.mean(np.abs(side[: len(learned)] - learned) < 2e-4) > 0.8
    assert train("bootstrapped", "--steps 1 --set user=required", data="made") == 0


def test_an_adapter_merges_quantizes_and_opens_upstream(home):
    before = weights("base")
    options = "--steps 3 --start-from base --set lora.rank=2 --set learning_rate=0.2"
    assert train("adapter", options) == 0
    assert_close(weights("base"), before, atol=0, rtol=0)
    assert run("export adapter --output merged --float32") == 0
    assert greedy("adapter") == greedy("merged") != greedy("base")

    config = json.loads((home / "adapter/config.json").read_text())
    ours = ("own_codec", "lm_gen_config")
    config = {k: v for k, v in config.items() if k not in ours and not k.endswith("_name")}
    files = home / "base/model.safetensors", home / "adapter/lora.safetensors"
    theirs = upstream_model(config, files[0], lora_weights=files[1])
    assert upstream_tokens(theirs, USER_CODES) == greedy("adapter")

    assert run("quantize adapter --bits 8 --output packed") == 0
    assert greedy("packed", bits=None) == greedy("merged", bits=8)


def test_an_adapter_refuses_a_base_that_was_trained_on():
    shutil.copytree("base", "growing")
    assert train("early", "--steps 1 --start-from growing --set lora.rank=2") == 0
    assert train("growing", "--steps 6 --set user_weight=0") == 0
    with pytest.raises(duologue.DuologueError, match="has changed since"):
        greedy("early")


def test_export_holds_one_matrix_at_a_time(home):
    checkpoint, alive, most = KyutaiCheckpoint("base"), [], 0

    def watched():
        nonlocal most
        for name, tensor in checkpoint.tensors():
            alive.append(weakref.ref(tensor := tensor.clone()))
            most = max(most, sum(ref() is not None and ref().ndim == 2 for ref in alive))
            yield name, tensor

    write_weights(home / "copy/model.safetensors", checkpoint.config, watched(), torch.float32)
    assert most <= 2
    assert_close(weights("copy"), weights("base"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "data", "options", "message"),
    [
        ("tiny", "mono", "--set user=required", "b.wav (in mono/"),
        ("misspelt.toml", "call", "", "misspelt.toml, line 3 has the unknown key model.widht"),
        ("cpu-2", "call", "--text text", "cpu-2.toml, line 3: needs_start is true"),
        ("cpu-1", "call", "", "call holds no text"),
        ("tiny", "text", "", "text holds no recordings"),
        ("tiny", "call", "--set model.codebooks=3", "has 2 codebooks, and the model takes 3"),
        ("tiny", "call", "--set lora.rank=2", "lora.rank needs --start-from"),
        ("tiny", "call", "--start-from poisoned", "The loss is nan at step 1, on a.wav (in call/"),
    ],
)
def test_faults_are_named_before_anything_is_saved(home, capsys, recipe, data, options, message):
    (home / "misspelt.toml").write_text('base = "tiny"\n[model]\nwidht = 8\n')
    shutil.copytree("base", "poisoned", dirs_exist_ok=True)
    poisoned = weights("base") | {"out_norm.alpha": torch.full((1, 1, 64), torch.nan)}
    safetensors.torch.save_file(poisoned, "poisoned/model.safetensors")
    assert train("refused", options, recipe, data) == 1
    assert message in capsys.readouterr().err
    assert not list(home.glob("refused/*.safetensors"))


def test_a_run_is_never_overwritten(capsys):
    before = weights("base")
    assert train("base", "--steps 9") == train("call") == 1
    assert capsys.readouterr().err.count("Choose a new folder") == 2
    assert_close(weights("base"), before, atol=0, rtol=0)


def test_a_start_leaves_its_codec_only_when_asked(capsys):
    shutil.copytree("base", "foreign")
    arrays, facts = stored.read(path := "foreign/codec/model.safetensors", "checkpoint")
    stored.write(path, "checkpoint", {name: -array for name, array in arrays.items()}, **facts)
    assert train("moved", "--steps 1 --start-from foreign") == 1
    assert "and the model's codec has others" in capsys.readouterr().err
    assert train("moved", "--steps 1 --start-from foreign --set new_codec=true") == 0
    moved, base = (duologue.load_lm(name).codec.model.fingerprint() for name in ("moved", "base"))
    assert moved == base


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_learns_what_a_cpu_does_and_resumes():
    options = "--set bfloat16=false --set user_mask_share=0 --set depth_share=1 --steps"
    assert train("on-cpu", f"{options} 6") == 0
    for steps in (3, 6):
        assert train("on-gpu", f"{options} {steps} --device cuda") == 0
    assert_close(weights("on-gpu"), weights("on-cpu"), atol=2e-3, rtol=0.02)
