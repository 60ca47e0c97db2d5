"""Reading either of Mimi's two layouts, `transformers`' and Kyutai's, as the other."""

import re

import torch
from torch import Tensor

from duologue.checkpoints.hub import TensorFiles
from duologue.checkpoints.loading import pair_up

_HEAD_SIZE = 64
_TO_KYUTAI = [
    (r"^decoder\.layers\.(2|5|8|11)\.conv\.", r"decoder.model.\1.convtr.convtr."),
    (r"^(..coder)\.layers\.(.*)\.conv\.", r"\1.model.\2.conv.conv."),
    (r"^downsample\.conv", "downsample.conv.conv.conv"),
    (r"^upsample\.conv", "upsample.convtr.convtr.convtr"),
    (r"_transformer\.layers", "_transformer.transformer.layers"),
    (r"q_proj\.weight", "in_proj_weight"),
    ("o_proj", "out_proj"),
    ("input_layernorm", "norm1"),
    ("post_attention_layernorm", "norm2"),
    (r"mlp\.fc", "linear"),
    ("self_attn_layer_scale", "layer_scale_1"),
    ("mlp_layer_scale", "layer_scale_2"),
    ("semantic_residual_vector_quantizer", "rvq_first"),
    ("acoustic_residual_vector_quantizer", "rvq_rest"),
    (r"layers\.(\d+)\.codebook", r"vq.layers.\1._codebook"),
    ("embed_sum", "embedding_sum"),
    ("initialized", "_initialized"),
]


_OLDER_NAMES = [
    ("in_proj_weight", "in_projs.0.weight"),
    ("in_proj_weight", "in_proj.weight"),
    ("out_proj.weight", "out_projs.0.weight"),
    ("embedding_sum", "embed_sum"),
    ("embedding_sum", "embed_avg"),
    ("cluster_usage", "cluster_size"),
]


def _kyutai_name(name: str) -> str:
    for pattern, replacement in _TO_KYUTAI:
        name = re.sub(pattern, replacement, name)
    return name


def in_kyutai_layout(files: TensorFiles) -> dict[str, Tensor]:
    renamed = {}
    for name in files:
        if "q_proj" in name:
            q, k, v = (files[name.replace("q_proj", f"{part}_proj")] for part in "qkv")
            renamed[_kyutai_name(name)] = torch.cat([pair_up(torch.cat([q, k]), _HEAD_SIZE), v])
        elif "k_proj" not in name and "v_proj" not in name:
            renamed[_kyutai_name(name)] = files[name]
    return renamed


class FromKyutaiLayout(TensorFiles):
    """A file in Kyutai's layout, read by `transformers`' names."""

    def _stored_name(self, name: str) -> str:
        name = _kyutai_name(re.sub("[kv]_proj", "q_proj", name))
        variants = (name.replace(usual, other) for usual, other in _OLDER_NAMES)
        return next(filter(super().__contains__, variants), name)

    def __contains__(self, name: str) -> bool:
        return super().__contains__(self._stored_name(name))

    def __getitem__(self, name: str) -> Tensor:
        tensor = super().__getitem__(self._stored_name(name))
        if not (part := re.search(r"\.([qkv])_proj", name)):
            return tensor
        rows = tensor.chunk(3)["qkv".index(part[1])]
        halves = rows.unflatten(0, (-1, _HEAD_SIZE // 2, 2)).transpose(1, 2).flatten(0, 2)
        return rows if part[1] == "v" else halves
