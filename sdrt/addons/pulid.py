"""PuLID: finding its layers in a file, and the person's embedding in another."""

from typing import Any

from sdrt.addons.image_prompt import embedding_rows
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
    return embedding_rows(part.tensors["pulid_id"], len(network.pulid_ca[0].norm1.weight), "PuLID")
