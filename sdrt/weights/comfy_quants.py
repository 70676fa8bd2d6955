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
from sdrt.graph.dtypes import F16, F32, I8, DType
from sdrt.graph.scaled import E4M3, E5M2, GROUPS, Codes, ScaledWeight, rotated
from sdrt.graph.weight import Weight, derived_weight, stored_bytes
from sdrt.weights import block_scales
from sdrt.weights.mapped import TensorFile
from sdrt.weights.other_quants import unreadable_quantisation

# All of these multiply the codes: "inv" says that it undoes the factor which made them.
_FP8_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv", "qscale_weight")
# sdrt does not round activations to FP8, and so has no use for their scales.
_UNUSED = ("comfy_quant", "input_scale", "scale_input", "input_scale_ub", "activation_scale", "qscale_act")
_SCALAR_SHAPES: list[tuple[int, ...]] = [(), (1,), (1, 1)]
_MARKERS = ("scaled_fp8", ".comfy_attention.config")


@dataclass(frozen=True)
class _Layer:
    """A ValueError or KeyError from any of its readers means that the file is damaged."""

    weight: Weight
    options: Mapping[str, Any]
    take: Callable[[str], Weight | None]  # removes one of the layer's other tensors from the file

    def extra(self, name: str, shapes: list[tuple[int, ...]]) -> Weight | None:
        if (found := self.take(name)) is not None and found.shape not in shapes:
            raise ValueError(f"its {name} has shape {found.shape} instead of {shapes[0]}")
        return found

    def required(self, name: str, shapes: list[tuple[int, ...]] | None = None) -> Weight:
        found = self.extra(name, shapes) if shapes else self.take(name)
        if found is None:
            raise ValueError(f"it lacks its {name}")
        return found

    @property
    def row_scale_shapes(self) -> list[tuple[int, ...]]:
        return [(len(self.weight), 1), (len(self.weight),), *_SCALAR_SHAPES]

    def scales(self, name: str) -> Callable[[slice], NDArray[np.float32]]:
        return self.by_row(self.required(name, self.row_scale_shapes))

    def by_row(self, scales: Weight | None) -> Callable[[slice], NDArray[np.float32]]:
        count = len(self.weight)
        return lambda rows: np.broadcast_to(1 if scales is None else scales.numpy().ravel(), count)[rows].astype("f")

    def rows(self, dtype: DType) -> Callable[[slice], NDArray[Any]]:
        if self.weight.ndim != 2 or self.weight.dtype not in (dtype, "u8"):
            raise ValueError(f"its weight is {self.weight.dtype} of shape {self.weight.shape}, not a matrix of {dtype}")
        return lambda rows: stored_bytes(self.weight).view(dtype.numpy).reshape(self.weight.shape)[rows]

    def scaled(self, codes: Codes, rotates: bool, per_byte: int = 1) -> ScaledWeight:
        group, width = self.options.get("convrot_groupsize", 256) if rotates else 0, self.weight.shape[1] * per_byte
        if rotates and (group not in GROUPS or width % group):
            raise ValueError(f"its {width} inputs cannot be rotated in groups of {group!r}")
        return ScaledWeight(self.weight, (len(self.weight), width), codes, int(group))


def _int8(layer: _Layer) -> Weight:
    codes = Codes(I8, layer.rows(I8), layer.scales("weight_scale"))
    return layer.scaled(codes, bool(layer.options.get("convrot")))


def _fp8(dtype: DType, layer: _Layer) -> Weight:
    weight = layer.weight
    given = {name: found for name in _FP8_SCALES if (found := layer.take(name)) is not None}
    if len(given) > 1:
        raise ValueError(f"it has both a {' and a '.join(given)}")
    if not given and layer.options["needs_scale"]:
        raise ValueError("it is in FP8 and lacks its scales")
    name, scale = given.popitem() if given else ("", None)
    if scale is not None and not scale.dtype.is_float and name != "weight_scale_inv":
        raise NotImplementedError("MXFP8 without ComfyUI's marker")  # its scales may or may not be tiled
    if scale is not None and (scale.shape not in layer.row_scale_shapes or scale.dtype == "u8"):
        return block_scales.block_scaled_fp8(weight, scale, layer.options["weight_block_size"])
    scales = layer.by_row(scale)
    if weight.ndim == 2:
        return layer.scaled(Codes(dtype, layer.rows(dtype), scales), rotates=False)

    def decode() -> NDArray[Any]:
        return (stored_bytes(weight).view(dtype.numpy).reshape(len(weight), -1) * scales(slice(None))[:, None]).astype(
            F16.numpy
        )

    return derived_weight(weight, weight.shape, F16, decode)


def _nvfp4(layer: _Layer) -> Weight:
    tensor_scale = layer.required("weight_scale_2", _SCALAR_SHAPES)
    return block_scales.nvfp4(layer.weight, layer.required("weight_scale"), tensor_scale)


def _mxfp8(layer: _Layer) -> Weight:
    return block_scales.mxfp8(layer.weight, layer.required("weight_scale"))


def _nibbles(packed: NDArray[np.int8]) -> NDArray[np.uint8]:
    """The even column is in the low half."""
    raw = packed.view(np.uint8)
    return np.stack([raw & 15, raw >> 4], -1).reshape(len(raw), -1)


def _w4a4(layer: _Layer) -> Weight:
    packed = layer.rows(I8)
    codes = Codes(I8, lambda rows: (_nibbles(packed(rows)) ^ 8).view(np.int8) - 8, layer.scales("weight_scale"))
    return layer.scaled(codes, rotates=True, per_byte=2)


def _w4a8(layer: _Layer) -> Weight:
    packed, size, (count, nbytes) = layer.rows(I8), layer.options.get("group_size", 16), layer.weight.shape
    if (steps := layer.take("weight_s_rel")) is None or steps.ndim != 2 or len(steps) != count or not steps.size:
        raise ValueError("it lacks a weight_s_rel with a row for each output")
    if (bits := 8 * nbytes / (steps.shape[1] * size)) != 4:
        raise NotImplementedError(f"asym_w4a8_int8 with {bits:g}-bit codes")
    book, correction = layer.extra("weight_codebook", [(16,)]), layer.extra("weight_correction", [steps.shape[::-1]])

    def values(rows: slice) -> NDArray[np.int8]:
        levels = (np.arange(-8, 8) if book is None else book.numpy()).astype(np.float32)
        step = (steps.numpy().view(E4M3.numpy) if steps.dtype == "u8" else steps.numpy())[rows].astype(np.float32)
        grid = levels[_nibbles(packed(rows))].reshape(*step.shape, -1) * step[..., None]
        return np.clip(np.rint(grid), -127, 127).astype(np.int8).reshape(len(step), -1)

    codes = Codes(I8, values, layer.scales("weight_s_channel"))
    weight = layer.scaled(codes, rotates=True, per_byte=2)
    if correction is None:
        return weight

    def corrected() -> NDArray[Any]:  # it no longer lies on the INT8 grid
        offsets = correction.numpy().T.astype(np.float32).repeat(size, 1)
        return (weight.numpy() + rotated(offsets, weight.group)).astype(F16.numpy)

    return derived_weight(weight, weight.shape, F16, corrected)


_READERS: dict[str, Callable[[_Layer], Weight]] = {
    "int8_tensorwise": _int8,
    "float8_e4m3fn": functools.partial(_fp8, E4M3),
    "float8_e5m2": functools.partial(_fp8, E5M2),
    "convrot_w4a4": _w4a4,
    "asym_w4a8_int8": _w4a8,
    "nvfp4": _nvfp4,
    "mxfp8": _mxfp8,
}
_ROTATABLE = ("int8_tensorwise", "convrot_w4a4", "asym_w4a8_int8")
_UNMARKED = {E4M3: "float8_e4m3fn", E5M2: "float8_e5m2"}


def with_quantised_layers(file: TensorFile, quantization: Mapping[str, Any]) -> TensorFile:
    """`quantization` is the `quantization_config` of the file's config.json, or empty."""
    tensors, path = {name: x for name, x in file.tensors.items() if not name.endswith(_MARKERS)}, "its header"
    stated = {
        "weight_block_size": quantization.get("weight_block_size"),
        # Elsewhere, FP8 without a scale is a plain cast.
        "needs_scale": bool(quantization) or any(name.endswith(".weight_scale_inv") for name in tensors),
    }
    try:
        listed = dict(json.loads(file.metadata.get("_quantization_metadata", '{"layers": {}}'))["layers"])
        for name in [name for name in tensors if name.endswith(".weight") or name == "weight"]:
            path, weight = name.removesuffix("weight"), tensors[name]
            marker = tensors.get(f"{path}comfy_quant")
            record = _listed(listed, path[:-1]) if marker is None else json.loads(stored_bytes(marker).tobytes())
            if record is None and weight.dtype not in _UNMARKED:
                _drop_unit_scale(tensors, path)
                continue
            options = {"format": _UNMARKED.get(weight.dtype), **(record or {}), **(record or {}).get("params", {})}
            if options["format"] not in _READERS:
                raise NotImplementedError(options["format"])
            if options.get("convrot") and options["format"] not in _ROTATABLE:
                raise NotImplementedError(f"{options['format']} with ConvRot")
            layer = _Layer(weight, options | stated, lambda end, path=path: tensors.pop(path + end, None))  # type: ignore[misc]
            tensors[name] = _READERS[options["format"]](layer)
            for end in _UNUSED:
                layer.take(end)
    except NotImplementedError as error:
        raise unreadable_quantisation(file.path, f"{str(error)!r:.60} at {path.rstrip('.')}") from None
    except (ArithmeticError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{file.path} is damaged at {path.rstrip('.')}: {error}. Download it again.") from None
    return replace(file, tensors={name: _widened(x) if x.dtype in _UNMARKED else x for name, x in tensors.items()})


def _drop_unit_scale(tensors: dict[str, Weight], path: str) -> None:
    """Older scaled files give a scale of 1 to the layers that they leave in 16 bits."""
    scale = tensors.get(f"{path}scale_weight")
    if scale is not None and (scale.numpy() == 1).all():
        del tensors[f"{path}scale_weight"]
        tensors.pop(f"{path}scale_input", None)


def _listed(records: Mapping[str, Any], path: str) -> Any:
    """The header may name layers without the prefix that their tensors have."""
    return records.get(path, records.get(path.removeprefix("model.diffusion_model.")))


def _widened(weight: Weight) -> Weight:
    """A plain cast to FP8 takes biases along."""
    return derived_weight(weight, weight.shape, F32, lambda: weight.numpy().astype(np.float32))
