"""Families of models: how to recognise one, condition it and call it."""

import contextlib
from collections.abc import Iterator

from sdrt.errors import ModelError
from sdrt.families.base import Family
from sdrt.families.ddpm import Ddpm
from sdrt.weights.checkpoint import Checkpoint

FAMILIES: dict[str, type[Family]] = {family.name: family for family in (Ddpm,)}


def identify(checkpoint: Checkpoint) -> tuple[type[Family], Checkpoint]:
    """The checkpoint's family, and the checkpoint under the names that the family uses."""
    for family in FAMILIES.values():
        if recognised := family.recognise(checkpoint):
            return family, recognised
    names = [name for part in checkpoint.parts.values() for name in part.tensors]
    if any("lora" in name.lower() for name in names):
        raise ModelError(f"{checkpoint.name} is a LoRA, not a model. Give the model that it was made for.")
    if "time_embedding.linear_1.weight" in names and not any(part.config for part in checkpoint.parts.values()):
        raise ModelError(f"{checkpoint.name} is a UNet without its settings. Give its whole diffusers folder.")
    raise ModelError(
        f"{checkpoint.name} is not of a family that sdrt runs ({', '.join(FAMILIES)}). See `sdrt inspect`."
    )


@contextlib.contextmanager
def blaming(checkpoint: Checkpoint) -> Iterator[None]:
    """Whatever goes wrong while networks are sized from a file's configuration is a fault of that file."""
    try:
        yield
    except ModelError as error:
        raise ModelError(f"cannot load {checkpoint.name}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(
            f"the configuration of {checkpoint.name} is not valid ({error}). Download it again."
        ) from error
