"""Filling a model from named tensors, packing each as it comes, with a cache of the result."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from duologue import stored
from duologue.errors import DuologueError
from duologue.files import announce, cache_folder, replacing
from duologue.layers.linear import Linear
from duologue.quantize import check_bits, pack_weight, quantize_, side_by_side

NamedTensors = Iterator[tuple[str, Tensor]]
Device = str | torch.device

_PACKAGE = Path(__file__).parent.parent
_PACKING_SOURCES = (
    "checkpoints/*.py",
    "models/*.py",
    "layers/*.py",
    "kernels/packing.py",
    "kernels/rounding.py",
    "quantize.py",
)
_ABANDONED_SECONDS, _UNUSED_SECONDS = 3600, 30 * 24 * 3600


class _SkipInitialization(TorchFunctionMode):
    """Random values on the meta device make torch import its compiler, which takes a second."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return func(*args, **(kwargs or {}))


def skeleton[Model: nn.Module](build: Callable[[], Model]) -> Model:
    """A model whose weights have shapes and no memory."""
    with torch.device("meta"), _SkipInitialization():
        return build()


def check_device(device: Device) -> None:
    try:
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three
        raise DuologueError(f'torch cannot use the device "{device}" here. Try "cpu".') from error


def _cache_path(model: nn.Module, files: Sequence[Path], bits: int) -> Path:
    """`what-version`: a new version of the same thing takes the old one's place."""
    what = (bits, getattr(model, "config", None), [str(path.resolve()) for path in files])
    code = [path for pattern in _PACKING_SOURCES for path in sorted(_PACKAGE.glob(pattern))]
    version = hashlib.sha256(b"".join(path.read_bytes() for path in code))
    version.update(
        repr([(path.stat().st_size, path.stat().st_mtime_ns) for path in files]).encode()
    )
    name = f"{hashlib.sha256(repr(what).encode()).hexdigest()[:16]}-{version.hexdigest()[:16]}"
    return cache_folder() / "weights" / f"{name}.safetensors"


def convert(
    model: nn.Module,
    tensors: Iterable[tuple[str, Tensor]],
    bits: int | None,
    origin: Path,
    moments: Callable[[str], Tensor | None] | None = None,
) -> dict[str, Tensor]:
    expected = model.state_dict()
    converted = {}
    for name, tensor in tensors:
        if name not in expected or tensor.shape != expected[name].shape:
            wanted = list(expected[name].shape) if name in expected else "no such tensor"
            raise DuologueError(
                f"In {origin}, {name} has shape {list(tensor.shape)}; "
                f"the configuration calls for {wanted}."
            )
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if bits and isinstance(owner, Linear) and leaf == "weight":
            converted[name] = pack_weight(owner, tensor, bits, moments(path) if moments else None)
        else:
            # Embeddings are only looked up, so they stay as small as they were stored.
            as_stored = bits and isinstance(owner, nn.Embedding)
            dtype = tensor.dtype if as_stored else expected[name].dtype
            converted[name] = tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if missing := expected.keys() - converted.keys():
        raise DuologueError(f"{origin} lacks the tensor {min(missing)}.")
    return converted


def assign(model: nn.Module, tensors: dict[str, Tensor]) -> None:
    while tensors:
        name, tensor = tensors.popitem()
        path, _, leaf = name.rpartition(".")
        owner = model.get_submodule(path)
        if isinstance(getattr(owner, leaf), nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
        setattr(owner, leaf, tensor)


def _read_packed(path: Path, model: nn.Module) -> dict[str, Tensor]:
    """Straight to where the kernels will read them: fresh memory costs more than the copy."""
    order = {name: index for index, name in enumerate(model.state_dict())}
    # Not mapped, or the file's pages would count as resident too.
    with safetensors.safe_open(path, "pt", backend="pread") as file:
        names = sorted(file.keys(), key=lambda name: order.get(name, -1))
        tensors = side_by_side(map(file.get_tensor, names), len(names), path.stat().st_size)
        return dict(zip(names, tensors, strict=True))


def packed_bits(path: Path) -> int | None:
    """The precision of a file that `duologue quantize` wrote; None for any other."""
    if stored.kind_of(path) != "packed":
        return None
    return stored.read(path, "packed", arrays=False)[1]["bits"]


def _checksum(tensors: dict[str, Tensor]) -> Tensor:
    """A sum of 64-bit words, which unlike a hash runs as fast as memory."""
    total = 0
    for tensor in tensors.values():
        data = tensor.flatten().view(torch.uint8).numpy()
        words, rest = np.split(data, [len(data) // 8 * 8])
        total += int(words.view(np.uint64).sum()) + int(rest.sum())
    return torch.tensor(total % (2**63 - 1))


def _keep(path: Path, packed: dict[str, Tensor]) -> None:
    for outdated in path.parent.glob(path.name.split("-")[0] + "-*"):
        outdated.unlink(missing_ok=True)
    # What a killed process left, and the weights of models that are no longer loaded.
    for pattern, seconds in ((".*", _ABANDONED_SECONDS), ("*.safetensors", _UNUSED_SECONDS)):
        for old in path.parent.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # another load has just moved it
                if time.time() - old.stat().st_mtime > seconds:
                    old.unlink()
    with replacing(path) as scratch:
        safetensors.torch.save_file(packed | {"checksum": _checksum(packed)}, scratch)


def _packed(
    model: nn.Module, tensors: Callable[[], NamedTensors], files: Sequence[Path], bits: int
) -> dict[str, Tensor]:
    path = _cache_path(model, files, bits)
    with contextlib.suppress(OSError, KeyError, safetensors.SafetensorError):  # absent or damaged
        packed = _read_packed(path, model)
        if packed.pop("checksum") == _checksum(packed):
            with contextlib.suppress(OSError):
                os.utime(path)
            return packed
    announce(f"Packing {type(model).__name__} at {bits} bits. This happens once.")
    packed = convert(model, tensors(), bits, files[0])
    # A cache that cannot be written only costs time at the next start.
    with contextlib.suppress(OSError, DuologueError):
        _keep(path, packed)
    return packed


def load_model[Model: nn.Module](
    build: Callable[[], Model],
    tensors: Callable[[], NamedTensors],
    files: Sequence[Path],
    *,
    bits: int | None,
    device: Device = "cpu",
) -> Model:
    """`tensors` yields our names and reads `files`. With `bits=None` the model stays trainable."""
    check_device(device)
    model = skeleton(build)
    if stored_bits := packed_bits(files[0]):
        if bits is None:
            raise DuologueError(
                f"{files[0]} is quantized, and cannot be trained. Use the original."
            )
        if bits != stored_bits:
            raise DuologueError(f"{files[0]} holds {stored_bits}-bit weights, not {bits}-bit.")
        packed = _read_packed(files[0], model)
        if unlike := packed.keys() ^ model.state_dict().keys():
            raise DuologueError(f"{files[0]} and its configuration disagree about {min(unlike)}.")
        assign(model, packed)
        quantize_(model, bits, device)
        return model
    if bits is None:
        assign(model, convert(model, tensors(), None, files[0]))
        return model.to(device)
    check_bits(bits)
    assign(model, _packed(model, tensors, files, bits))
    quantize_(model, bits, device)
    return model


def pair_up(weight: Tensor, head_size: int) -> Tensor:
    """Reorder query or key rows from transformers' rotary halves to our adjacent pairs."""
    return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)


def stack_taps(weight: Tensor) -> Tensor:
    """torch's Conv1d weight, [outputs, inputs, taps] -> ours"""
    return weight.transpose(1, 2).flatten(1)
