"""The arguments of `Pipeline.generate`: the settings, the input pictures, and what only Python can give."""

import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from sdrt.declarations import checking
from sdrt.declarations.limits import MAX_BATCH
from sdrt.declarations.parts import PathLike
from sdrt.declarations.pictures import PICTURES, InputPictures
from sdrt.declarations.settings import Settings
from sdrt.declarations.table import declare, table_of
from sdrt.encoders.base import PromptEmbeds
from sdrt.errors import ModelError, SettingError
from sdrt.families.base import Family
from sdrt.lora.matching import Lora
from sdrt.pictures.reading import open_picture
from sdrt.sampling.noise import Array
from sdrt.text.tags import MAX_STRENGTH
from sdrt.weights.named_files import NamedFile, without_suffix

Progress: TypeAlias = Callable[[int, int], None]
Preview: TypeAlias = Callable[[Image.Image], None]
Callback: TypeAlias = Callable[[int, float, Array], ArrayLike | None]
Loras: TypeAlias = PathLike | Sequence[PathLike] | Mapping[Any, float]

OUTPUT_TYPES = ("pil", "np", "latent")
PREVIEW_METHODS = ("proj", "tae", "vae")
_FOR_EACH_PROMPT = (
    "prompt",
    "negative_prompt",
    "prompt_embeds",
    "pooled_prompt_embeds",
    "negative_prompt_embeds",
    "negative_pooled_prompt_embeds",
)


@dataclass(frozen=True, kw_only=True)
class GenerateArguments(InputPictures, Settings):
    """It is never made. It is the signature of `generate`, `stream` and `plan`."""

    prompt: str | Sequence[str] = field(  # type: ignore[assignment]
        default="", kw_only=False, metadata={"help": "what to draw; each of a list gets batch_count pictures"}
    )
    negative_prompt: str | Sequence[str] = declare("", "what to steer away from; one, or one for each prompt")  # type: ignore[assignment]
    seed: int | None = declare(Settings.seed, "that of the first picture; None or a negative one draws it at random")  # type: ignore[assignment]
    loras: Loras | None = declare(None, "a LoRA's path, a list of them, or a dict of paths and strengths")
    latents: ArrayLike | None = declare(None, "the noise to start from, as (pictures, channels, height, width)")
    prompt_embeds: PromptEmbeds | ArrayLike | None = declare(None, "from encode_prompt, in place of the prompt")
    pooled_prompt_embeds: ArrayLike | None = declare(None, "for SDXL and FLUX.1, if prompt_embeds is a bare array")
    negative_prompt_embeds: PromptEmbeds | ArrayLike | None = declare(None, "the same for the negative prompt")
    negative_pooled_prompt_embeds: ArrayLike | None = declare(None, "likewise")
    output_type: Literal["pil", "np", "latent"] = declare("pil", "what to return for a picture", choices=OUTPUT_TYPES)
    callback: Callback | None = declare(
        None, "called after each step with its number, the noise left and the latents; it may return others"
    )
    progress: Progress | None = declare(None, "called after each step with the steps done and those of all pictures")
    preview: Preview | None = declare(None, "called with a picture of where sampling is heading")
    preview_method: Literal["proj", "tae", "vae"] | None = declare(
        None,
        "how that is made: small and rough, by the tiny VAE, or by the VAE",
        usual="tae if there is a tiny VAE, otherwise proj",
        choices=PREVIEW_METHODS,
    )
    preview_interval: int = declare(1, "the steps from one preview to the next")


ARGUMENTS = table_of(GenerateArguments)


def for_each_prompt(arguments: Mapping[str, Any], model: Family) -> list[dict[str, Any]]:
    """Check the names of a call's arguments, and divide it into one for each prompt. Seeds run on through them all."""
    checking.refuse_unknown(arguments, ARGUMENTS)
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in ("callback", "progress", "preview"):
        if name in given and not callable(given[name]):
            raise SettingError(f"{name} must be a function; got {given[name]!r:.80}")
    if "seed" in arguments:
        given.setdefault("seed", -1)
    given |= {name: _files_read(given[name]) for name in PICTURES if name in given}
    _unpack_embeds(given, "")
    _unpack_embeds(given, "negative_")

    lists = {name: _listed(name, given[name]) for name in _FOR_EACH_PROMPT if name in given}
    prompts = max(map(len, lists.values()), default=1)
    for name, values in lists.items():
        if len(values) not in (1, prompts) or not values:
            raise SettingError(f"{name} has {len(values)} items; give one, or one for each prompt")

    counts = checking.check({name: given.get(name) for name in ("seed", "batch_count")})
    latents = None if "latents" not in given else latent_batch(given["latents"], model)
    if latents is not None:
        counts.setdefault("batch_count", max(len(latents) // prompts, 1))
    each = counts.get("batch_count", 1)
    if prompts * each > MAX_BATCH:
        raise SettingError(f"a call may make {MAX_BATCH:,} pictures, and this asks for {prompts * each:,}")
    if latents is not None and len(latents) != prompts * each:
        raise SettingError(f"latents has {len(latents)} items, for {prompts * each} pictures; give one for each")
    seed = counts.get("seed", Settings.seed)
    if prompts > 1 and seed < 0:
        seed = checking.random_seed()

    calls = []
    for number in range(prompts):
        call = given | counts | {name: values[number % len(values)] for name, values in lists.items()}
        if prompts > 1:
            call["seed"] = seed + number * each
        if latents is not None:
            call["latents"] = latents[number * each : (number + 1) * each]
        calls.append(call)
    return calls


def _files_read(value: Any) -> Any:
    """Decode the pictures that are given as file objects, since some of those can be read only once."""
    if isinstance(value, list | tuple):
        return [_files_read(item) for item in value]
    return open_picture(value) if hasattr(value, "read") else value


def _unpack_embeds(given: dict[str, Any], prefix: str) -> None:
    """Spell a `PromptEmbeds` as diffusers' two arguments."""
    embeds = given.get(f"{prefix}prompt_embeds")
    if isinstance(embeds, PromptEmbeds):
        given[f"{prefix}prompt_embeds"] = embeds.states
        if embeds.pooled is not None:
            given.setdefault(f"{prefix}pooled_prompt_embeds", embeds.pooled)


def _listed(name: str, value: Any) -> list[Any]:
    """List an argument's value for each prompt. That of an embedding keeps a batch axis of one."""
    if name.endswith("embeds"):
        return list(float_array(name, value, 2 if "pooled" in name else 3)[:, None])
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def latent_batch(latents: Any, model: Family) -> Array:
    return float_array("latents", latents, 5 if model.makes_video else 4)


def float_array(name: str, value: Any, axes: int) -> Array:
    """Read an argument as a batch of finite F32 values with so many `axes`. One item may lack the batch axis."""
    try:
        array = np.asarray(value, np.float32)
    except (RuntimeError, TypeError, ValueError) as error:
        raise SettingError(f"{name} must be a NumPy array of numbers ({error!s:.200})") from None
    if array.ndim not in (axes - 1, axes) or not array.size:
        raise SettingError(f"{name} must have {axes} axes, or {axes - 1} for one item; its shape is {array.shape}")
    if not np.isfinite(array).all():
        raise SettingError(f"{name} has values that are not finite")
    return array if array.ndim == axes else array[None]


def given_embeds(call: Mapping[str, Any], prefix: str, widths: Sequence[int]) -> PromptEmbeds | None:
    """Check the embeddings of a call's prompt, or with the `prefix` "negative_" of its negative prompt."""
    names = [f"{prefix}prompt_embeds", f"{prefix}pooled_prompt_embeds"]
    given = {name: call[name].shape[-1] for name in names if name in call}
    if not given:
        return None
    needed = dict(zip(names, widths, strict=False))
    if given != needed:
        raise SettingError(
            f"this model takes {_describe(needed) or 'no embeddings'}, and got {_describe(given)}. "
            "Its encode_prompt makes them."
        )
    return PromptEmbeds(*(call[name] for name in needed))


def _describe(widths: Mapping[str, int]) -> str:
    return " and ".join(f"{name} of width {width}" for name, width in widths.items())


def given_loras(loras: Any) -> list[Lora]:
    """Read the argument `loras`."""
    if isinstance(loras, str | os.PathLike):
        loras = [loras]
    if isinstance(loras, Mapping):
        return [_lora(path, strength) for path, strength in loras.items()]
    if isinstance(loras, list | tuple):
        return [_lora(path, 1) for path in loras]
    raise SettingError(f"loras must be a path, a list of paths, or a dict of paths and strengths; got {loras!r:.80}")


def _lora(name: Any, strength: Any) -> Lora:
    if not isinstance(name, str | os.PathLike):
        raise SettingError(f"a LoRA is given by its path, as in loras={{'ink.safetensors': 0.8}}; got {name!r:.80}")
    if not isinstance(strength, numbers.Real) or not abs(float(strength)) <= MAX_STRENGTH:
        raise SettingError(f"a LoRA's strength must be from -{MAX_STRENGTH} to {MAX_STRENGTH}; got {strength!r:.80}")
    path = Path(os.path.expanduser(name)).absolute()
    if not os.path.isfile(path):
        raise ModelError(f"there is no LoRA file {name}. Check the path.")
    return Lora(NamedFile(without_suffix(path.name), path), float(strength), float(strength))
