"""The Triton kernels run on a GPU, or else in Triton's interpreter. The graphs need a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from test_kernels import LAYERS, packed, randomized, relative_error

from duologue import load_lm
from duologue.layers.convolution import Conv
from duologue.layers.linear import Linear
from duologue.layers.transformer import Transformer, TransformerConfig
from duologue.models.mimi import Mimi, MimiConfig
from duologue.quantize import pack_weight, unpack_weight
from duologue.runtime.codec import Codec
from duologue.runtime.graph import Replayed
from duologue.runtime.moshi import Moshi
from duologue.runtime.rows import mapped
from duologue.runtime.together import Row, advance, run_together

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="there is no GPU")


@pytest.fixture
def in_triton(monkeypatch):
    def make(module, bits):
        with monkeypatch.context() as patch:
            patch.setattr("duologue.quantize._runs_triton", lambda device: True)
            return packed(module, bits, device=DEVICE)

    return make


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@pytest.mark.parametrize("name", LAYERS)
def test_linear_equals_torch_on_the_stored_weights(in_triton, name, bits):
    layer = randomized(LAYERS[name]())
    if name == "large" and DEVICE == "cpu":  # the interpreter is slow
        layer = randomized(Linear(2200, 9))
    fast = in_triton(layer, bits)
    layer.weight.data = unpack_weight(layer, bits, pack_weight(layer, layer.weight, bits))
    for batch, steps in [(1, 1), (3, 1), (2, 35)]:
        x = torch.randn(batch, steps, layer.inputs)
        residual = torch.randn(batch, steps, layer.outputs) / 100
        actual = fast(x.to(DEVICE), residual.to(DEVICE)).cpu()
        assert relative_error(actual, layer(x, residual)) < (2e-5 if bits == 32 else 4e-3)


@pytest.mark.parametrize("bits", [16, 8])
def test_inputs_may_exceed_float16(in_triton, bits):
    layer, x = randomized(Linear(64, 16)), torch.randn(1, 3, 64) * 1e7
    assert relative_error(in_triton(layer, bits)(x.to(DEVICE)).cpu(), layer(x)) < 0.01


@pytest.mark.parametrize("bits", [32, 16])
def test_convolution(in_triton, bits):
    conv = randomized(Conv(5, 7, 6, stride=3, elu_first=True))
    x, past = torch.randn(2, 60, 5), torch.randn(2, 3, 5)
    actual = in_triton(conv, bits)(x.to(DEVICE), past.to(DEVICE))[0].cpu()
    assert relative_error(actual, conv(x, past)[0]) < (1e-5 if bits == 32 else 1e-3)


@pytest.mark.parametrize(
    ("ring_bits", "pinned", "options"),
    [
        (32, None, {"context": 8, "rope_period": None}),
        (16, None, {"context": 150, "kv_heads": 1, "head_size": 24}),
        (32, [0, 70], {"context": 150}),
        (8, [5, 0], {"context": 150}),
    ],
)
def test_attention_equals_torch_before_and_after_the_ring_turns(
    in_triton, ring_bits, pinned, options
):
    model = randomized(
        Transformer(TransformerConfig(width=32, layers=1, heads=2, hidden=8, chunk=3, **options))
    )
    fast = in_triton(model, 32)
    state = model.init_state(2, ring_bits)._replace(pinned=pinned and torch.tensor(pinned))
    for skipped, steps in [(0, 3), (66, 3), (76, 1), (1, 3), (200, 2)]:
        if skipped:
            state = model(torch.randn(2, skipped, 32) * 3, state)[1]
        x = torch.randn(2, steps, 32) * 3
        theirs = mapped(lambda t: t.to(DEVICE, copy=True), state)
        actual, theirs = fast(x.to(DEVICE), theirs)
        expected, state = model(x, state)
        limit = 1e-4 if ring_bits == 32 else 3e-3
        assert relative_error(actual.cpu() - x, expected - x) < limit
        assert (
            relative_error(theirs.rings[0].keys.float().cpu(), state.rings[0].keys.float()) < limit
        )


def test_wrong_tensors_never_reach_a_kernel(in_triton):
    config = TransformerConfig(width=32, layers=1, heads=2, hidden=8, context=9)
    model = in_triton(Transformer(config), 16)
    with pytest.raises(ValueError, match="float32"):
        model(torch.zeros(1, 1, 31, device=DEVICE))
    with pytest.raises(ValueError, match="does not fit"):
        model(torch.zeros(2, 1, 32, device=DEVICE), model.init_state(1))


@needs_gpu
@pytest.mark.parametrize(
    ("kind", "guidance"), [("moshi", 1), ("personaplex", 1), ("stt", 1), ("hibiki", 2)]
)
def test_a_batch_gives_the_tokens_of_a_cpu(family, kind, guidance):
    results = []
    for device in ("cpu", "cuda"):
        lm = load_lm(family(kind), bits=32, cache_bits=32, device=device)
        batch, rng = lm.batch(3, guidance=guidance, pins=True), np.random.default_rng(0)
        sessions, made = [batch.session(temperature=0) for _ in range(3)], []
        if kind == "personaplex":
            sessions[1].prompt(rng.integers(64, size=(70, 17)))
        for _ in range(100):
            codes = rng.integers(2048, size=(3, lm.settings.heard_codebooks))
            due = {s: c for s, c in zip(sessions, codes, strict=True) if rng.random() < 0.8}
            made += [frame.tolist() for frame in batch.step(due).values() if frame is not None]
        results.append(made)
    assert len(results[0]) > 200
    assert results[0] == results[1]


def test_one_graph_serves_states_in_any_company(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("duologue.runtime.graph.captured", lambda step, device: step)

    def running_sum(x, state):
        return x + state[0], [x + state[0]]

    replayed, totals = Replayed(running_sum), torch.zeros(4, 2, device=DEVICE)
    rows = [Row([torch.zeros(1, 2, device=DEVICE)]) for _ in totals]
    for due in ([0, 1, 2], [3], [0, 1, 2, 3], [1, 2, 3], [1, 2, 3], [0]):
        totals[due] += (x := torch.randn(len(due), 2, device=DEVICE))
        assert torch.equal(advance(replayed, x, [rows[k] for k in due]), totals[due])
    assert list(replayed._graphs) == [(4, 2), (1, 2)]


@pytest.fixture(scope="module")
def codecs():
    torch.manual_seed(0)
    mimi = Mimi(MimiConfig()).requires_grad_(False)
    for quantizer in (mimi.semantic, mimi.acoustic):
        quantizer.vectors.normal_()
    return [Codec(packed(mimi, 32, device=device)) for device in ("cpu", "cuda")]


@needs_gpu
def test_codec_streams_equal_a_cpus_files_in_changing_company(codecs):
    (cpu, gpu), rng = codecs, np.random.default_rng(0)
    audio = rng.normal(size=(5, 30 * 1920)).astype(np.float32) * 3
    codes = np.stack(cpu.encode_batch(audio))
    streams, done = [gpu.stream() for _ in audio], [[] for _ in audio]

    def frame(row):
        at = len(done[row])
        heard = yield from streams[row].encoding(audio[None, row, 1920 * at : 1920 * (at + 1)])
        played = yield from streams[row].decoding(codes[None, row, :, at : at + 1])
        done[row].append((heard[0], played[0]))

    while min(map(len, done)) < 30:
        due = [row for row in range(5) if len(done[row]) < 30 and rng.random() < 0.6]
        assert not any(run_together([frame(row) for row in due]))
    for row, frames in enumerate(done):
        heard, played = (np.concatenate(part, -1) for part in zip(*frames, strict=True))
        assert np.mean(heard == codes[row]) > 0.98
        np.testing.assert_allclose(played, cpu.decode(codes[row]), atol=1e-4)
    assert np.mean(gpu.encode(audio[0]) == codes[0]) > 0.98


@needs_gpu
def test_calls_may_begin_while_others_run(family, codecs):
    lm = load_lm(family("moshi"), device="cuda")
    lm.codec = codecs[1]
    model, audio = Moshi(lm, None, None), np.random.default_rng(0).normal(size=48_000) / 4

    def call(seed):
        with model.session(seed=seed) as session:
            return np.concatenate([frame.audio for frame in session.feed(audio)])

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(call, range(12)))
    np.testing.assert_array_equal(together, [call(seed) for seed in range(12)])
    assert not np.array_equal(together[0], together[1])
