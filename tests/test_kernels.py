import copy
import os
import platform
import subprocess
import sys
import threading

import pytest
import torch
from torch.testing import assert_close

from duologue.kernels.packing import rotation
from duologue.layers.convolution import Conv
from duologue.layers.linear import Linear, Norm
from duologue.layers.transformer import Transformer, TransformerConfig
from duologue.quantize import quantize_, unpack_weight


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 4
    return module.requires_grad_(False)


def packed(module, bits, **options):
    fast = copy.deepcopy(module)
    quantize_(fast, bits, **options)
    return fast


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


LAYERS = {
    "plain": lambda: Linear(192, 128),
    "one output": lambda: Linear(70, 1, bias=True),
    "one input": lambda: Linear(1, 20, bias=True, activation="elu", min_bits=16),
    "layer norm": lambda: Linear(100, 77, bias=True, norm=Norm("layer", 100), activation="gelu"),
    "gated": lambda: Linear(64, 41, norm=Norm("rms", 64), activation="gated_silu", scale=0.5),
    "large": lambda: Linear(1024, 700),
}


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
@pytest.mark.parametrize("name", LAYERS)
def test_linear_equals_torch_on_the_stored_weights(name, bits):
    layer = randomized(LAYERS[name]())
    fast = packed(layer, bits)
    stored = unpack_weight(layer, bits, fast.weight)
    assert relative_error(stored, layer.weight) <= {32: 0, 16: 5e-4, 8: 6e-3, 4: 0.1}[bits]
    layer.weight.data = stored
    for batch, steps in [(1, 1), (1, 2), (3, 1), (1, 4), (1, 5), (2, 3), (3, 67)]:
        x = torch.randn(batch, steps, layer.inputs)
        residual = torch.randn(batch, steps, layer.outputs) / 100
        error = relative_error(fast(x, residual), layer(x, residual))
        assert error < (2e-5 if bits >= 16 else 0.06 if layer.outputs == 1 else 0.02)


@pytest.mark.parametrize("bits", [8, 4])
def test_integer_products_do_not_saturate(bits):
    layer = Linear(64, 64).requires_grad_(False)
    levels = torch.full((64, 64), 2.0**bits - 1)
    levels[:, 0] = 0
    layer.weight.copy_(levels @ rotation().T)
    x = torch.tensor([127.0, -127.0])[None, :, None].expand(1, 2, 64) @ rotation().T
    assert_close(packed(layer, bits)(x), layer(x))


def test_an_outlier_does_not_drown_its_group():
    layer, x = Linear(64, 64).requires_grad_(False), torch.randn(1, 50, 64)
    x[..., 7] = 100
    fast = packed(layer, 8)
    layer.weight.data = unpack_weight(layer, 8, fast.weight)
    assert (fast(x) - layer(x)).std() < 0.03  # plain rounding gives 0.13


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_torch_route_for_other_devices(bits):
    layer = randomized(LAYERS["gated"]())
    x = torch.randn(2, 3, 64)
    assert relative_error(packed(layer, bits, kernels=False)(x), packed(layer, bits)(x)) < 0.02


def test_convolution():
    conv = randomized(Conv(5, 7, 6, stride=3, elu_first=True))
    x, past = torch.randn(2, 6000, 5), torch.randn(2, 3, 5)
    assert_close(packed(conv, 32)(x, past), conv(x, past))


@pytest.mark.parametrize("bits", [32, 16])
@pytest.mark.parametrize(
    "options",
    [
        {"heads": 2, "context": 70},
        {"heads": 6, "kv_heads": 2, "head_size": 128, "context": 5},
        {"heads": 4, "context": 500, "causal": False, "rope_period": None},
        {"heads": 2, "context": 200, "cross_attention": True},
    ],
)
def test_attention(options, bits):
    model = randomized(Transformer(TransformerConfig(width=64, layers=2, hidden=32, **options)))
    fast = packed(model, bits)
    x, source = torch.randn(2, 333, 64) * 3, torch.randn(2, 75, 64)

    def run(transformer, state):
        memory = transformer.remember(source) if model.config.cross_attention else None
        return transformer(x, state, memory=memory)[0] - x

    expected, limit = run(model, None), 1e-5 if bits == 32 else 2e-3
    assert relative_error(run(fast, None), expected) < limit
    if model.config.causal:
        assert relative_error(run(fast, fast.init_state(2)), expected) < limit


def test_wrong_tensors_never_reach_a_kernel():
    fast = packed(Linear(64, 64), 16)
    for x, residual in [
        (torch.zeros(1, 1, 63), None),
        (torch.zeros(1, 1, 64).half(), None),
        (torch.zeros(1, 2, 64), torch.zeros(1, 1, 64)),
    ]:
        with pytest.raises(ValueError, match="float32"):
            fast(x, residual)
    model = packed(
        Transformer(TransformerConfig(width=32, layers=1, heads=2, hidden=8, context=9)), 16
    )
    with pytest.raises(ValueError, match="does not fit"):
        model(torch.zeros(2, 1, 32), model.init_state(1))


def test_threads_share_the_pool():
    fast = packed(Linear(512, 512), 8)
    inputs = [torch.randn(1, rows, 512) for rows in (1, 7, 30)]
    wrong = []

    def work(x, expected):
        wrong.extend(x.shape for _ in range(300) if not torch.equal(fast(x), expected))

    threads = [threading.Thread(target=work, args=(x, fast(x))) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these routes are x86's")
@pytest.mark.parametrize(
    ("cpu", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("x86-64", "")]
)
def test_other_processors(cpu, features):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_processors"]
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("ring_bits", [32, 8])
@pytest.mark.parametrize("kernels", [False, True])
def test_pinned_steps_stay_in_view_as_if_just_before_the_window(kernels, ring_bits):
    config = TransformerConfig(
        width=32, layers=1, heads=2, kv_heads=1, hidden=8, context=100, chunk=7
    )
    model = randomized(Transformer(config))
    fast = packed(model, 32, kernels=kernels)
    x, pinned = torch.randn(3, 400, 32) * 3, [0, 5, 70]
    state = fast.init_state(3, ring_bits)._replace(pinned=torch.tensor(pinned))
    actual = fast(x, state)[0]
    for row, count in enumerate(pinned):
        for end in (3, 64, 100, 101, 129, 250, 400):
            seen = torch.cat(
                [x[row, : min(count, end)], x[row, max(count, end - 100 + count) : end]]
            )
            expected = model(seen[None])[0][0, -1]
            error = relative_error(actual[row, end - 1] - seen[-1], expected - seen[-1])
            assert error < (1e-4 if ring_bits == 32 else 0.02)
