"""PuLID: finding its layers in a file, and the person's embedding in another."""

from typing import Any

import numpy as np

from sdrt.errors import ModelError
from sdrt.nets.flux import Flux
from sdrt.nets.pulid import Pulid
from sdrt.sampling.noise import Array
from sdrt.weights.checkpoint import Part
from sdrt.weights.names import count


def pulid_network(part: Part, transformer: Any) -> Pulid:
    """Build and load PuLID's layers for this network. The file also has the encoder of faces, which is not run."""
    if type(transformer) is not Flux or not transformer.config.is_flux1:
        raise ModelError("sdrt runs PuLID with FLUX.1 alone. Leave --pulid-weights out.")
    config = transformer.config
    inner, width = part.tensors["pulid_ca.0.to_q.weight"].shape
    face_width = part.tensors["pulid_ca.0.to_kv.weight"].shape[1]
    network = Pulid(config.double_layers, config.single_layers, width, face_width, inner)
    if (count(part.tensors, "pulid_ca"), width) != (len(network.pulid_ca), config.width):
        raise ModelError("its layers do not fit this model's blocks. Use PuLID for FLUX.1, with a model that is whole.")
    return network.load(part.tensors)


def face_tokens(part: Part, network: Pulid) -> Array:
    tokens = part.tensors["pulid_id"]
    width = len(network.pulid_ca[0].norm1.weight)
    if tokens.shape[-1:] != (width,):
        raise ModelError(f"it has the shape {tokens.shape}, and PuLID needs rows of {width}. Extract it again.")
    return tokens.numpy().astype(np.float32).reshape(-1, width)
