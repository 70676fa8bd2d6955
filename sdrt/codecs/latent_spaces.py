"""The latent spaces of published VAEs. Several have VAEs of the same shapes, which only file names tell apart."""

import re
from typing import NamedTuple


class LatentSpace(NamedTuple):
    named: str  # a pattern for the names of its VAEs, in lower case and with nothing but letters and digits
    tiny_vae: str


# In the order in which a name is tried.
LATENT_SPACES = {
    "flux2": LatentSpace("flux[23]|taef2|klein", "TAEF2"),
    "flux": LatentSpace("flux|taef1|zimage|^ae$", "TAEF1"),
    "sd3": LatentSpace("sd3|diffusion3", "TAESD3"),
    "sdxl": LatentSpace("xl", "TAESDXL"),
    "sd": LatentSpace("taesd|ftmse|ftema|klf8|sd1|sd2|v15", "TAESD"),
}


def space_named(name: str) -> str:
    """Say which space a VAE's file name points to. Empty if it points to none."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return next((space for space, known in LATENT_SPACES.items() if re.search(known.named, letters)), "")
