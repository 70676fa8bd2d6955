"""Refusing, by name, the quantised layouts that sdrt does not decode."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.weights.mapped import TensorFile

# The end of a tensor's name that only this layout has.
_LAYOUTS = {
    "bitsandbytes": r"absmax|quant_map|quant_state\.bitsandbytes__\w+|SCB",
    "SVDQuant": r"wscales",
    "GPTQ or AWQ": r"qweight|qzeros",
    "compressed-tensors' packed integers": r"weight_packed",
    "Quanto": r"weight\._data(\._data)?",
    "HQQ": r"W_q",
    "torchao": r"_weight_(qdata|int_data)",
    "EXL2 or EXL3": r"q_invperm|trellis",
    "ModelOpt's NVFP4": r"weight_scale_2",
}
# Their FP8 checkpoints hold codes and scales in the forms that comfy_quants decodes.
_FP8_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt")
_TRANSFORMS = ("transform_config", "sparsity_config")  # compressed-tensors' rotations and bit masks


def unreadable_quantisation(path: Path, layout: str) -> ModelError:
    """Make the error to raise for a layout that sdrt does not decode."""
    return ModelError(
        f"{path} is quantised as {layout}, which sdrt does not read. Get a version in 16 bits, FP8 or GGUF, or "
        "in ComfyUI's INT8, W4A8, W4A4, NVFP4 or MXFP8."
    )


def refuse_other_layouts(file: TensorFile) -> None:
    """Raise ModelError if any quantised layer is left in a file whose known ones have been decoded."""
    names = "\n".join(file.tensors)
    for layout, suffix in _LAYOUTS.items():
        if match := re.search(rf"\.({suffix})$", names, re.MULTILINE):
            raise unreadable_quantisation(file.path, f"{layout} (it has tensors named *{match[0]})")
    for name, weight in file.tensors.items():
        if name.endswith(".weight") and not weight.dtype.is_float:
            raise unreadable_quantisation(file.path, f"{weight.dtype} in an unknown layout, at {name!r}")


def checked_quantization_config(folder: Path, config: Any) -> Mapping[str, Any]:
    """Return the `quantization_config` of a config.json, if it describes something that sdrt decodes."""
    if not config:
        return {}
    if not isinstance(config, dict):
        raise ModelError(f"{folder / 'config.json'} has a quantization_config that is no object. Download it again.")
    method = config.get("quant_method", "bitsandbytes" if "load_in_8bit" in config else None)
    if method not in _FP8_METHODS:
        raise unreadable_quantisation(folder, f"{method!r:.40}")
    for key in _TRANSFORMS:
        if config.get(key):
            raise unreadable_quantisation(folder, f"{method!r} with a {key}")
    block = config.get("weight_block_size") or [1, 1]
    is_two_integers = isinstance(block, list) and [type(length) for length in block] == [int, int]
    if not is_two_integers or min(block) < 1:
        raise ModelError(f"{folder / 'config.json'} has a weight_block_size of {block!r:.40}. Download it again.")
    return config
