"""Translating the names that checkpoints give their tensors."""

import re
from collections.abc import Mapping

from sdrt.graph.weight import Weight

_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


def with_current_attention_names(tensors: Mapping[str, Weight]) -> dict[str, Weight]:
    """Early diffusers files name the projections of a pixel attention differently."""
    old = re.compile(rf"(attentions\.\d+\.)({'|'.join(_OLD_ATTENTION)})(?=\.)")
    return {
        old.sub(lambda found: found[1] + _OLD_ATTENTION[found[2]], name): weight for name, weight in tensors.items()
    }
