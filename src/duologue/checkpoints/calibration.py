"""Packing a model for keeps, with rounding that is fitted to the inputs that it really meets."""

from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from duologue import stored
from duologue.checkpoints.loading import NamedTensors, convert
from duologue.kernels.packing import turned
from duologue.layers.linear import Linear

_MOMENTS_BYTES = 3e9  # held at once; a larger model takes more passes over the calibration data


class Moments:
    """Each layer's input moments, gathered a few layers ahead of where they are asked for."""

    def __init__(self, model: nn.Module, run: Callable[[], object], bits: int) -> None:
        """`run` passes the calibration data through `model`, at any precision."""
        self._run = run
        self._waiting = {
            name: layer
            for name, layer in model.named_modules()
            if isinstance(layer, Linear) and layer.stored_bits(bits) == 4
        }
        self._ready: dict[str, Tensor | None] = {}
        self._progress = tqdm(total=len(self._waiting), unit="layer", leave=False, disable=None)

    def __call__(self, name: str) -> Tensor | None:
        """None for a layer that keeps more bits, or that calibration never reaches."""
        if name in self._waiting:
            self._gather(name)
        self._progress.update(name in self._ready)
        return self._ready.pop(name, None)

    @torch.no_grad()
    def _gather(self, wanted: str) -> None:
        hooks: list[RemovableHandle] = []
        held = sum(m.nbytes for m in self._ready.values() if m is not None)
        for name in dict.fromkeys([wanted, *self._waiting]):
            held += 4 * self._waiting[name].inputs ** 2
            if hooks and held > _MOMENTS_BYTES:
                break

            def add(layer: nn.Module, arguments: tuple[Tensor, ...], name: str = name) -> None:
                assert isinstance(layer, Linear)
                x = arguments[0] if layer.norm is None else layer.norm(arguments[0])
                x = turned(x.flatten(0, 1)).flatten(1)
                # A few tokens, such as the first, have huge inputs that would drown the others.
                lengths = x.norm(dim=1, keepdim=True).clamp(min=1e-30)
                x *= (4 * lengths.median() / lengths).clamp(max=1)
                earlier = self._ready[name]
                self._ready[name] = x.T @ x if earlier is None else earlier.addmm_(x.T, x)

            self._ready[name] = None
            hooks.append(self._waiting.pop(name).register_forward_pre_hook(add))
        self._run()
        for hook in hooks:
            hook.remove()


def write_packed(
    path: Path,
    shapes: nn.Module,
    tensors: NamedTensors,
    bits: int,
    origin: Path,
    moments: Moments | None,
) -> None:
    """`shapes` is the model's skeleton. `load_model` reads the file as it is."""
    packed = convert(shapes, tensors, bits, origin, moments)
    safetensors.torch.save_file(packed, path, stored.metadata("packed", bits=bits))
