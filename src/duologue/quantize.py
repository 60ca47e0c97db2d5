"""Turn a trainable model into a fast one by changing what runs under its layers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from duologue.errors import DuologueError
from duologue.kernels import packing
from duologue.kernels.attention import attention, new_ring
from duologue.kernels.emit import LANES
from duologue.kernels.fused import FusedSteps
from duologue.kernels.join import join
from duologue.kernels.linear import MatrixKernel
from duologue.layers.attention import Attention, Clock, Ring
from duologue.layers.convolution import Conv
from duologue.layers.linear import Linear

BITS = (32, 16, 8, 4)
_LINE_BYTES = 64


class _InPlaceOf(Attention):
    def __init__(self, plain: Attention) -> None:
        super().__init__(plain.heads, plain.kv_heads, plain.head_size, plain.context, plain.causal)
        self.ring_bits = plain.ring_bits


class KernelAttention(_InPlaceOf):
    def new_ring(
        self, batch: int, slots: int, device: torch.device, bits: int | None = None
    ) -> Ring:
        return Ring(*new_ring(batch, self.kv_heads, slots, self.head_size, bits or self.ring_bits))

    def forward(self, qkv: Tensor, clock: Clock, ring: Ring | None) -> Tensor:
        context = self.context
        if ring is None:
            if clock.visible is not None:
                return super().forward(qkv, clock, ring)
            batch, steps, _ = qkv.shape
            context = min(context, steps) if self.causal else steps
            ring = self.new_ring(batch, steps + context if self.causal else steps, qkv.device)
        return attention(qkv, ring, clock, self.heads, context, self.causal)

    def remember(self, kv: Tensor) -> Ring:
        ring = self.new_ring(len(kv), kv.shape[1], kv.device)
        attention(kv, ring, _timeless(kv), 0, kv.shape[1], False)
        return ring

    def recall(self, queries: Tensor, memory: Ring, length: int) -> Tensor:
        return attention(queries, memory, _timeless(queries), self.heads, length, False)


class TritonAttention(_InPlaceOf):
    def __init__(self, plain: Attention, kernel: Callable[..., Tensor]) -> None:
        super().__init__(plain)
        self._kernel = kernel

    def forward(self, qkv: Tensor, clock: Clock, ring: Ring | None) -> Tensor:
        if ring is None:
            return super().forward(qkv, clock, ring)
        return self._kernel(qkv, ring, clock, self.heads, self.context)


def _timeless(x: Tensor) -> Clock:
    return Clock(torch.zeros(len(x), dtype=torch.long), None)


def check_bits(bits: int) -> None:
    if bits not in BITS:
        raise DuologueError(f"bits is {bits!r}; it must be 32, 16, 8 or 4.")


def _gated(layer: Linear) -> bool:
    return layer.activation == "gated_silu"


def pack_weight(layer: Linear, weight: Tensor, bits: int, moments: Tensor | None = None) -> Tensor:
    """`layer`'s weight as bytes, at `bits` or at the least that the layer tolerates."""
    ordered = weight[packing.gated_order(len(weight))] if _gated(layer) else weight
    return packing.pack(ordered.detach(), layer.stored_bits(bits), moments)


def unpack_weight(layer: Linear, bits: int, packed: Tensor) -> Tensor:
    bits = layer.stored_bits(bits)
    if not _gated(layer):
        return packing.unpack(packed, layer.outputs, layer.inputs, bits)
    panels = packing.unpack(packed, len(packed) * packing.PANEL, layer.inputs, bits)
    halves = panels.unflatten(0, (len(packed), 2, -1)).transpose(0, 1).flatten(1, 2)
    return halves[:, : layer.outputs].flatten(0, 1)


def _set_weight(layer: Linear, weight: Tensor) -> None:
    layer.weight = nn.Parameter(weight, requires_grad=False)


def side_by_side(tensors: Iterable[Tensor], count: int, most_bytes: int) -> Iterator[Tensor]:
    """Copies in one allocation, which gets huge pages, in the order in which they will be read."""
    arena = torch.from_numpy(np.empty(most_bytes + (count + 1) * _LINE_BYTES, np.uint8))
    arena, used = arena[-arena.data_ptr() % _LINE_BYTES :], 0
    for tensor in tensors:
        yield arena[used : used + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        used += tensor.nbytes + -tensor.nbytes % _LINE_BYTES


def _fused_steps(layer: Linear, bits: int) -> FusedSteps:
    norm = layer.norm
    return FusedSteps(
        inputs=layer.inputs,
        outputs=layer.outputs,
        bits=layer.stored_bits(bits),
        activation=layer.activation,
        bias=layer.bias,
        scale=layer.scale,
        norm_gain=norm.weight if norm else None,
        norm_shift=norm.bias if norm else None,
        norm_eps=norm.eps if norm else 0.0,
    )


def _swap_attention(model: nn.Module, faster: Callable[[Attention], Attention]) -> None:
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child) is Attention:
                setattr(module, name, faster(child))


def _use_numba(model: nn.Module, layers: list[Linear], bits: int) -> None:
    if len({layer.weight.untyped_storage().data_ptr() for layer in layers}) > 1:
        size = sum(layer.weight.nbytes for layer in layers)
        copies = side_by_side((layer.weight for layer in layers), len(layers), size)
        for layer, copy in zip(layers, copies, strict=True):
            _set_weight(layer, copy)
    for layer in layers:
        layer.kernel = MatrixKernel(layer.weight, _fused_steps(layer, bits))
    for module in model.modules():
        if isinstance(module, Conv):
            module.join = join
    _swap_attention(model, lambda a: a if a.head_size % LANES else KernelAttention(a))


def _runs_triton(device: torch.device) -> bool:
    """torch's CUDA builds bring it on Linux. It supports Ampere and later."""
    if device.type != "cuda" or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _use_triton(model: nn.Module, layers: list[Linear], bits: int, device: torch.device) -> None:
    from duologue.kernels.cuda import attention, linear

    for layer in layers:
        kernel = linear.MatrixKernel(layer.weight.to(device), _fused_steps(layer, bits))
        layer.kernel = kernel
        _set_weight(layer, kernel.weight)
    _swap_attention(model, lambda plain: TritonAttention(plain, attention.attention))


def _use_torch(layers: list[Linear], bits: int) -> None:
    for layer in layers:
        if (stored := layer.stored_bits(bits)) < 16:
            layer.unpack = partial(unpack_weight, layer, bits)
        else:
            weight = unpack_weight(layer, bits, layer.weight)
            _set_weight(layer, weight.half() if stored == 16 else weight)


def quantize_(
    model: nn.Module, bits: int, device: str | torch.device = "cpu", *, kernels: bool = True
) -> None:
    """Pack the `Linear` weights that are not packed yet, and move the model for good.

    A CPU and a GPU with Triton get kernels. Other devices, or `kernels=False`, get plain torch:
    float weights at 32 and 16 bits, and weights unpacked for each call at 8 and 4.
    """
    check_bits(bits)
    model.requires_grad_(False).eval()
    layers = [module for module in model.modules() if isinstance(module, Linear)]
    for layer in layers:
        if layer.weight.is_floating_point():
            _set_weight(layer, pack_weight(layer, layer.weight, bits))
    for module in model.modules():
        if isinstance(module, Attention):
            module.ring_bits = max(bits, 16)
    device = torch.device(device)
    if kernels and _runs_triton(device):
        _use_triton(model, layers, bits, device)
    elif kernels and device.type == "cpu":
        _use_numba(model, layers, bits)
    else:
        _use_torch(layers, bits)
    model.to(device)
