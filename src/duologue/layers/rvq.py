"""Residual vector quantization."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from duologue.layers.linear import Linear, argmax


class ResidualQuantizer(nn.Module):
    vectors: Tensor

    def __init__(self, width: int, code_width: int, codebook_size: int, levels: int) -> None:
        super().__init__()
        self.project_in = Linear(width, code_width, min_bits=32)
        self.project_out = Linear(code_width, width, min_bits=16)
        self.register_buffer("vectors", torch.zeros(levels, codebook_size, code_width))
        # The nearest vector c has the largest x·c - |c|²/2, so the search is one more Linear.
        self.searches = nn.ModuleList(
            Linear(code_width, codebook_size, bias=True, min_bits=32) for _ in range(levels)
        )

    @staticmethod
    def search_bias(vectors: Tensor) -> Tensor:
        return vectors.square().sum(-1) / -2

    def encode(self, latent: Tensor) -> list[Tensor]:
        """[B, T, width] -> each level's codes, [B, T]"""
        residual = self.project_in(latent)
        codes = []
        for search, vectors in zip(self.searches, self.vectors, strict=True):
            codes.append(argmax(search(residual)))
            residual = residual - F.embedding(codes[-1], vectors)
        return codes

    def decode(self, codes: Tensor, added_to: Tensor | None = None) -> Tensor:
        """The first K levels, [B, K, T] -> [B, T, width]"""
        chosen = zip(codes.unbind(1), self.vectors, strict=False)
        return self.project_out(sum(F.embedding(level, table) for level, table in chosen), added_to)
