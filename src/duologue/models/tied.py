"""Token tables that are a learned projection of Mimi's frozen codebook vectors.

Codes that sound alike then share what is learned about them, and a table costs an eighth of the
parameters. Tying is done from outside, and a tied table expands into a plain one.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from duologue.models.moshi import RQConfig, RQTransformer

# How the name of a tied table ends: in a model that has been tied, and in a file.
TORCH_TIED, TIED = ".parametrizations.weight.original", ".tied"


def tied_tables(codebooks: int) -> dict[str, int]:
    """Each table's module name and its codebook, where stream k holds codebook k."""
    tables = {"head": 0} | {f"embeddings.{k}": k for k in range(codebooks)}
    for step in range(codebooks - 1):
        tables |= {f"depth.embeddings.{step}": step, f"depth.heads.{step}": step + 1}
    return tables


def tied_audio_tables(config: RQConfig, codebooks: int, heads: bool = True) -> dict[str, int]:
    """The same where text comes first, and then the codebooks of each speaker."""
    steps = config.depth.context if config.depth else 0
    tables = {f"embeddings.{k + 1}": k for k in range(len(config.streams) - 1)}
    tables |= {f"depth.embeddings.{k + 1}": k for k in range(steps - 1)}
    tables |= {f"depth.heads.{k}": k for k in range(steps) if heads}
    return {name: k % codebooks for name, k in tables.items()}


def code_features(vectors: Tensor) -> Tensor:
    """[K, size, code width] codebooks, centred and scaled to rows of about unit length."""
    centred = vectors - vectors.mean(1, keepdim=True)
    return centred / centred.square().sum(-1).mean(-1).sqrt()[:, None, None]


def expand(features: Tensor, compact: Tensor) -> Tensor:
    """`compact` is the projection, then a free row for each special token."""
    projection, special = compact.split([features.shape[1], len(compact) - features.shape[1]])
    return torch.cat([(features @ projection).float(), special])


class _Tie(nn.Module):
    features: Tensor

    def __init__(self, features: Tensor, deviation: float) -> None:
        super().__init__()
        self.register_buffer("features", features, persistent=False)
        self.deviation = deviation

    def forward(self, compact: Tensor) -> Tensor:
        return expand(self.features, compact)

    def right_inverse(self, table: Tensor) -> Tensor:
        """Called once, for the starting value."""
        size, code_width = self.features.shape
        return torch.randn(code_width + len(table) - size, table.shape[1]) * self.deviation


def tie_(model: RQTransformer, vectors: Tensor, tables: dict[str, int] | None = None) -> None:
    features = code_features(vectors)
    for name, codebook in (tables or tied_tables(len(model.embeddings))).items():
        tie = _Tie(features[codebook], 0.2 if "embeddings" in name else 0.02)
        parametrize.register_parametrization(model.get_submodule(name), "weight", tie)
