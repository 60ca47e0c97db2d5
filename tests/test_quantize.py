import pytest
import torch
from conftest import EXAMPLE

from duologue import DuologueError, load_lm
from duologue.checkpoints import calibration
from duologue.cli import main
from duologue.kernels import packing
from duologue.kernels.rounding import nearest
from duologue.streams import Layout


def test_a_fitted_grid_beats_the_range():
    groups = torch.randn(2000, 64, generator=torch.Generator().manual_seed(0))

    def error(**options):
        levels, step, lowest = nearest(groups, 4, **options)
        return (lowest.float() + levels * step.float() - groups).square().mean()

    assert error() < 0.9 * error(refits=0)


@pytest.mark.parametrize("value", [0.0, 0.3])
def test_a_constant_matrix_survives(value):
    weight = torch.full((3, 70), value)
    for moments in (None, torch.zeros(128, 128)):
        assert (
            packing.unpack(packing.pack(weight, 4, moments), 3, 70, 4) - weight
        ).abs().max() <= value / 4 + 1e-5


def test_calibration_moves_the_error_to_where_inputs_are_small():
    torch.manual_seed(0)
    weight, x = (
        torch.randn(100, 200),
        torch.randn(4000, 200) * torch.logspace(1, -1, 200)[torch.randperm(200)],
    )
    seen = packing.turned(x[:2000]).flatten(1)

    def error(moments):
        stored = packing.unpack(packing.pack(weight, 4, moments), 100, 200, 4)
        return (x[2000:] @ (stored - weight).T).square().mean()

    assert error(seen.T @ seen) < 0.5 * error(None)


def test_a_quantized_folder_stands_alone(family, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(calibration, "_MOMENTS_BYTES", 3e5)  # so that it takes several passes
    source = family("moshi")
    for name, options in {
        "plain": [],
        "fitted": ["--calibration", str(EXAMPLE), str(EXAMPLE)],
    }.items():
        assert main(["quantize", str(source), "--output", str(tmp_path / name), *options]) == 0
    exact = load_lm(source, bits=32).model
    inputs = Layout(exact.config.streams).training_pair(torch.randint(64, (1, 100, 17)))[0]

    def logits(model):
        return model.head(model(inputs)[0])

    plain, fitted = (logits(load_lm(tmp_path / name).model) for name in ("plain", "fitted"))
    assert torch.equal(plain, logits(load_lm(source, bits=4).model))
    assert not torch.equal(plain, fitted)
    assert (fitted - logits(exact)).norm() < 0.5 * logits(exact).norm()
    with pytest.raises(DuologueError, match="holds 4-bit weights"):
        load_lm(tmp_path / "plain", bits=8)
    assert main(["quantize", str(source), "--output", str(tmp_path / "plain")]) == 1
    assert main(["export", str(tmp_path / "plain"), "--output", str(tmp_path / "again")]) == 1
    assert "already quantized" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fitted", "plain"]
