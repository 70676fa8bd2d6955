"""The quantised layers of safetensors, in ComfyUI's formats and in transformers' FP8.

Each becomes one weight, and its scales and markers are taken out.
"""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.errors import ModelError
from sdrt.graph.dtypes import F16, F32, I8, DType, Shape
from sdrt.graph.scaled import E4M3, E5M2, GROUPS, Codes, ScaledWeight, rotated
from sdrt.graph.weight import Weight, derived_weight, stored_bytes
from sdrt.weights import block_scales
from sdrt.weights.mapped import TensorFile
from sdrt.weights.other_quants import unreadable_quantisation

# All of these multiply the codes: "inv" says that it undoes the factor which made them.
_FP8_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv", "qscale_weight")
# sdrt does not round activations to FP8, and so has no use for their scales.
_UNUSED = ("comfy_quant", "input_scale", "scale_input", "input_scale_ub", "activation_scale", "qscale_act")
_SCALAR_SHAPES: list[Shape] = [(), (1,), (1, 1)]
_MARKERS = ("scaled_fp8", ".comfy_attention.config")


@dataclass(frozen=True)
class _Layer:
    """One quantised layer of a file.

    A ValueError or KeyError from any of its readers means that the file is damaged.
    """

    weight: Weight
    options: Mapping[str, Any]
    prefix: str  # of the names of its tensors
    file_tensors: dict[str, Weight]

    def take(self, name: str, shapes: list[Shape] | None = None) -> Weight | None:
        """Remove one of the layer's other tensors from the file, and check that it has one of `shapes`."""
        tensor = self.file_tensors.pop(self.prefix + name, None)
        if tensor is not None and shapes and tensor.shape not in shapes:
            raise ValueError(f"its {name} has shape {tensor.shape} instead of {shapes[0]}")
        return tensor

    def take_required(self, name: str, shapes: list[Shape] | None = None) -> Weight:
        tensor = self.take(name, shapes)
        if tensor is None:
            raise ValueError(f"it lacks its {name}")
        return tensor

    @property
    def row_scale_shapes(self) -> list[Shape]:
        """The shapes of a scale for each row, or of one for them all."""
        return [(len(self.weight), 1), (len(self.weight),), *_SCALAR_SHAPES]

    def take_row_scales(self, name: str) -> Callable[[slice], NDArray[np.float32]]:
        return self.scale_reader(self.take_required(name, self.row_scale_shapes))

    def scale_reader(self, scales: Weight | None) -> Callable[[slice], NDArray[np.float32]]:
        """Make a function that gives the scales of some rows. Without `scales`, they are 1."""
        row_count = len(self.weight)

        def read(rows: slice) -> NDArray[np.float32]:
            values = 1 if scales is None else scales.numpy().ravel()
            return np.broadcast_to(values, row_count)[rows].astype(np.float32)

        return read

    def code_reader(self, dtype: DType) -> Callable[[slice], NDArray[Any]]:
        """Make a function that gives some rows of the weight's bytes, viewed as `dtype`."""
        weight = self.weight
        if weight.ndim != 2 or weight.dtype not in (dtype, "u8"):
            raise ValueError(f"its weight is {weight.dtype} of shape {weight.shape}, not a matrix of {dtype}")
        return lambda rows: stored_bytes(weight).view(dtype.numpy).reshape(weight.shape)[rows]

    def scaled_weight(self, codes: Codes, convrot: bool, codes_per_byte: int = 1) -> ScaledWeight:
        width = self.weight.shape[1] * codes_per_byte
        group = self.options.get("convrot_groupsize", 256) if convrot else 0
        if convrot and (group not in GROUPS or width % group):
            raise ValueError(f"its {width} inputs cannot be rotated in groups of {group!r}")
        return ScaledWeight(self.weight, (len(self.weight), width), codes, int(group))


def _read_int8(layer: _Layer) -> Weight:
    codes = Codes(I8, layer.code_reader(I8), layer.take_row_scales("weight_scale"))
    return layer.scaled_weight(codes, convrot=bool(layer.options.get("convrot")))


def _read_fp8(dtype: DType, layer: _Layer) -> Weight:
    """Read FP8 with no scale, or with one for the tensor, for each row or for each block."""
    weight = layer.weight
    scale = _take_fp8_scale(layer)
    if scale is not None and (scale.shape not in layer.row_scale_shapes or scale.dtype == "u8"):
        return block_scales.block_scaled_fp8(weight, scale, layer.options["weight_block_size"])
    read_scales = layer.scale_reader(scale)
    if weight.ndim == 2:
        codes = Codes(dtype, layer.code_reader(dtype), read_scales)
        return layer.scaled_weight(codes, convrot=False)

    def decode_filter() -> NDArray[Any]:
        values = stored_bytes(weight).view(dtype.numpy).reshape(len(weight), -1)
        return (values * read_scales(slice(None))[:, None]).astype(F16.numpy)

    return derived_weight(weight, weight.shape, F16, decode_filter)


def _take_fp8_scale(layer: _Layer) -> Weight | None:
    """Take the layer's scale, under whichever name it has."""
    scales = {}
    for name in _FP8_SCALES:
        scale = layer.take(name)
        if scale is not None:
            scales[name] = scale
    if len(scales) > 1:
        raise ValueError(f"it has both a {' and a '.join(scales)}")
    if not scales:
        if layer.options["needs_scale"]:
            raise ValueError("it is in FP8 and lacks its scales")
        return None
    name, scale = scales.popitem()
    if not scale.dtype.is_float and name != "weight_scale_inv":
        raise NotImplementedError("MXFP8 without ComfyUI's marker")  # its scales may or may not be tiled
    return scale


def _read_nvfp4(layer: _Layer) -> Weight:
    tensor_scale = layer.take_required("weight_scale_2", _SCALAR_SHAPES)
    return block_scales.nvfp4(layer.weight, layer.take_required("weight_scale"), tensor_scale)


def _read_mxfp8(layer: _Layer) -> Weight:
    return block_scales.mxfp8(layer.weight, layer.take_required("weight_scale"))


def _nibbles(packed: NDArray[np.int8]) -> NDArray[np.uint8]:
    """Unpack two 4-bit codes from each byte. The even column is in the low half."""
    raw = packed.view(np.uint8)
    return np.stack([raw & 15, raw >> 4], axis=-1).reshape(len(raw), -1)


def _read_w4a4(layer: _Layer) -> Weight:
    """Read signed 4-bit codes, which are held as INT8."""
    read_packed = layer.code_reader(I8)

    def read_codes(rows: slice) -> NDArray[np.int8]:
        return (_nibbles(read_packed(rows)) ^ 8).view(np.int8) - 8  # extends the sign

    codes = Codes(I8, read_codes, layer.take_row_scales("weight_scale"))
    return layer.scaled_weight(codes, convrot=True, codes_per_byte=2)


def _read_w4a8(layer: _Layer) -> Weight:
    """Read 4-bit indices into a codebook, which a scale for each group brings onto the INT8 grid."""
    read_packed = layer.code_reader(I8)
    group_size = layer.options.get("group_size", 16)
    row_count, row_bytes = layer.weight.shape
    group_scales = layer.take("weight_s_rel")  # (rows, groups)
    if group_scales is None or group_scales.ndim != 2 or len(group_scales) != row_count or not group_scales.size:
        raise ValueError("it lacks a weight_s_rel with a row for each output")
    bits = 8 * row_bytes / (group_scales.shape[1] * group_size)
    if bits != 4:
        raise NotImplementedError(f"asym_w4a8_int8 with {bits:g}-bit codes")
    codebook = layer.take("weight_codebook", [(16,)])
    correction = layer.take("weight_correction", [group_scales.shape[::-1]])

    def read_codes(rows: slice) -> NDArray[np.int8]:
        levels = np.arange(-8, 8) if codebook is None else codebook.numpy()
        scales = group_scales.numpy()
        if group_scales.dtype == "u8":
            scales = scales.view(E4M3.numpy)
        scales = scales[rows].astype(np.float32)
        values = levels.astype(np.float32)[_nibbles(read_packed(rows))]
        values = values.reshape(*scales.shape, -1) * scales[..., None]  # (rows, groups, group size)
        return np.clip(np.rint(values), -127, 127).astype(np.int8).reshape(len(scales), -1)

    codes = Codes(I8, read_codes, layer.take_row_scales("weight_s_channel"))
    weight = layer.scaled_weight(codes, convrot=True, codes_per_byte=2)
    if correction is None:
        return weight

    def corrected() -> NDArray[Any]:  # it no longer lies on the INT8 grid
        offsets = correction.numpy().T.astype(np.float32).repeat(group_size, axis=1)
        return (weight.numpy() + rotated(offsets, weight.group)).astype(F16.numpy)

    return derived_weight(weight, weight.shape, F16, corrected)


_READERS: dict[str, Callable[[_Layer], Weight]] = {
    "int8_tensorwise": _read_int8,
    "float8_e4m3fn": functools.partial(_read_fp8, E4M3),
    "float8_e5m2": functools.partial(_read_fp8, E5M2),
    "convrot_w4a4": _read_w4a4,
    "asym_w4a8_int8": _read_w4a8,
    "nvfp4": _read_nvfp4,
    "mxfp8": _read_mxfp8,
}
_ROTATABLE = ("int8_tensorwise", "convrot_w4a4", "asym_w4a8_int8")
_FP8_FORMATS = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2"}  # these need no marker


def with_quantised_layers(file: TensorFile, quantization: Mapping[str, Any]) -> TensorFile:
    """Replace the tensors of each quantised layer by one weight.

    `quantization` is the `quantization_config` of the file's config.json, or empty.
    """
    tensors = {name: tensor for name, tensor in file.tensors.items() if not name.endswith(_MARKERS)}
    file_options: dict[str, Any] = {
        "weight_block_size": quantization.get("weight_block_size"),
        # Elsewhere, FP8 without a scale is a plain cast.
        "needs_scale": bool(quantization) or any(name.endswith(".weight_scale_inv") for name in tensors),
    }
    weight_names = [name for name in tensors if name.endswith(".weight") or name == "weight"]

    place = "its header"  # what is being read, for errors
    try:
        header_records = dict(json.loads(file.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"])
        for name in weight_names:
            prefix = name.removesuffix("weight")
            place = prefix.rstrip(".")
            weight = tensors[name]
            record = _layer_record(tensors, header_records, prefix)
            if record is None and weight.dtype not in _FP8_FORMATS:
                _drop_unit_scale(tensors, prefix)
                continue
            options = _layer_options(weight, record or {}) | file_options
            layer = _Layer(weight, options, prefix, tensors)
            tensors[name] = _READERS[options["format"]](layer)
            for unused in _UNUSED:
                layer.take(unused)
    except NotImplementedError as error:
        raise unreadable_quantisation(file.path, f"{str(error)!r:.60} at {place}") from None
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{file.path} is damaged at {place}: {error}. Download it again.") from None

    for name, tensor in tensors.items():
        if tensor.dtype in _FP8_FORMATS:  # a plain cast to FP8 takes biases along
            tensors[name] = _as_f32(tensor)
    return replace(file, tensors=tensors)


def _layer_record(tensors: Mapping[str, Weight], header_records: Mapping[str, Any], prefix: str) -> Any:
    """Find the JSON that says how a layer is quantised: in its marker tensor, or else in the header."""
    marker = tensors.get(f"{prefix}comfy_quant")
    if marker is not None:
        return json.loads(stored_bytes(marker).tobytes())
    path = prefix.removesuffix(".")
    short_path = path.removeprefix("model.diffusion_model.")  # which the header may have instead
    return header_records.get(path, header_records.get(short_path))


def _layer_options(weight: Weight, record: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten a layer's record, and raise NotImplementedError for a format that has no reader."""
    options = {"format": _FP8_FORMATS.get(weight.dtype), **record, **record.get("params", {})}
    if options["format"] not in _READERS:
        raise NotImplementedError(options["format"])
    if options.get("convrot") and options["format"] not in _ROTATABLE:
        raise NotImplementedError(f"{options['format']} with ConvRot")
    return options


def _drop_unit_scale(tensors: dict[str, Weight], prefix: str) -> None:
    """Remove the scale of 1 that older scaled files give to the layers that they leave in 16 bits."""
    scale = tensors.get(f"{prefix}scale_weight")
    if scale is not None and (scale.numpy() == 1).all():
        del tensors[f"{prefix}scale_weight"]
        tensors.pop(f"{prefix}scale_input", None)


def _as_f32(weight: Weight) -> Weight:
    return derived_weight(weight, weight.shape, F32, lambda: weight.numpy().astype(np.float32))
