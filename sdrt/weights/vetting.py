"""Checking that sdrt honours everything in a model's files.

A tensor beside a weight in use, or a key of a configuration, is obeyed, known to be harmless, or
an error. known_keys.py lists the keys.
"""

import fnmatch
import logging
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import Weight

# Tensors that may be in any part: buffers that are computed afresh, the tables of other programs'
# samplers, and the scales of quantised activations, which sdrt finds for itself.
_HARMLESS_TENSORS = re.compile(
    r"(.*\.)?(position_ids|logit_scale|inv_freq|attn_mask|input_scale|scale_input|[kv]_scale|comfy_attention\.config)"
    r"|(model_sampling|model_ema|embedding_manager)\..*|denoiser\.sigmas"
)
_DENOISERS = ("unet", "transformer")


@dataclass(frozen=True)
class Keys:
    """What sdrt knows of one kind of configuration. Names are separated by spaces, and may have * in them."""

    # sdrt reads these, or the tensors' shapes show them.
    obeyed: str = ""
    # These have no bearing on a picture.
    harmless: str = ""
    # Options that sdrt runs with these values only.
    only: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    # Each must equal what sdrt counts in the tensors, under our name for it.
    counted: Mapping[str, str] = field(default_factory=dict)
    # The key that holds its writer's version, and the version that is described here.
    library: tuple[str, tuple[int, int]] | None = None

    def knows(self, key: str) -> bool:
        if key in self.only or key in self.counted:
            return True
        patterns = ["_*", *self.obeyed.split(), *self.harmless.split()]
        return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)


def check_config(
    name: str, config: Mapping[str, Any], keys: Keys, counted: Mapping[str, Any], converted: bool = False
) -> None:
    """Raise ModelError for a key that sdrt would not honour.

    `counted` is the configuration that the tensors gave. A `converted` file keeps what its source
    had and cannot be edited, so its unknown keys are let through.
    """
    allow_unknown = converted or _is_from_older_library(config, keys)
    for key, value in (config | config.get("text_config", {})).items():
        setting = f"its {name} sets {key} to {value!r:.80}"
        if key in keys.only and value not in keys.only[key]:
            usual = keys.only[key][0]
            raise ModelError(
                f"{setting}, which sdrt does not run. Use a model with the usual value, such as {usual!r}."
            )
        if key in keys.counted:
            shown = counted.get(keys.counted[key], value)
            if value != shown:
                raise ModelError(
                    f"{setting}, but the weights show {shown!r}. Use the configuration that came with the weights."
                )
        is_component = isinstance(value, list) and name == "model_index.json"
        is_unset = value is None or value == [None, None]
        if not (keys.knows(key) or is_unset or (allow_unknown and not is_component)):
            raise ModelError(
                f"{setting}, which sdrt does not know. If that has no bearing on the picture, remove it from the file."
            )


def _is_from_older_library(config: Mapping[str, Any], keys: Keys) -> bool:
    """Say whether an earlier version of the library wrote it.

    A key that today's version lacks is then one that today's ignores.
    """
    if not keys.library:
        return False
    version_key, described = keys.library
    version = re.match(r"(\d{1,9})\.(\d{1,9})", str(config.get(version_key)))
    return version is not None and (int(version[1]), int(version[2])) < described


def check_tensors(name: str, tensors: Mapping[str, Weight], used: Collection[str], ignored: re.Pattern[str]) -> None:
    """Raise ModelError for an unknown tensor among the weights that a part uses, and warn of one elsewhere.

    `ignored` matches `part.tensor` for those that the family knows to be harmless.
    """
    strays = []
    for key in tensors:
        if key in used or _HARMLESS_TENSORS.fullmatch(key) or ignored.fullmatch(f"{name}.{key}"):
            continue
        strays.append(key)
    if not strays:
        return
    # A relative with more layers would give wrong pictures, so nothing unknown passes in a denoiser.
    if name.endswith(_DENOISERS):
        raise ModelError(f"its {name} has {len(strays)} tensors that this family lacks, such as {strays[0]!r}")
    # By the file's own names, since an unknown tensor is not renamed along with its neighbours.
    layers = _outermost_layers([tensors[key].name for key in used])
    beside = [tensors[key].name for key in strays if tensors[key].name.startswith(layers)]
    if beside:
        raise ModelError(
            f"its {name} has {len(beside)} unknown tensors among its weights, such as {beside[0]!r}, and would give "
            "another picture without them. It needs a plain file, a GGUF, or one in ComfyUI's formats"
        )
    logging.getLogger("sdrt").warning("%d tensors are not used, such as %r", len(strays), strays[0])


def _outermost_layers(names: list[str]) -> tuple[str, ...]:
    """List the prefixes one level below what all `names` share, as in "text_model.encoder."."""
    paths = [name.split(".") for name in names]
    shared = 0
    for level in zip(*paths, strict=False):
        if len(set(level)) > 1:
            break
        shared += 1
    return tuple({".".join(path[: shared + 1]) + "." for path in paths})
