"""Settings that change how the steps are taken."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.declarations.table import declare
from sdrt.sampling.caches import CACHES


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    eta: float | None = declare(
        None,
        "how much fresh noise the sampler adds in each step",
        usual="the sampler's own",
        limits=(0, 1),
        a1111_label="Eta",
        other_names="ddim_eta",
    )
    sigmas: Sequence[float] = declare(
        (),
        "the noise level of each step, falling, in place of steps and scheduler",
        limits=(0, 100_000),
        a1111_label="Sigmas",
        other_names="custom_sigmas timesteps",
    )
    guidance_rescale: float = declare(
        0.0,
        "how far to bring the guided output back to the prompt's contrast; 0.7 suits v-prediction",
        limits=(0, 1),
        optional=True,
        a1111_label="CFG Rescale",
        a1111_field="cfg_rescale",
        other_names="rescale_cfg diffusers_guidance_rescale",
    )
    slg_scale: float = declare(
        0.0,
        "skip-layer guidance, for transformers; 2.8 suits SD 3.5 Medium",
        limits=(0, 1000),
        optional=True,
        a1111_label="SLG scale",
        other_names="skip_layer_guidance_scale",
    )
    skip_layers: Sequence[int] = declare(
        (7, 8, 9),
        "the blocks that it leaves out, counted from 0",
        limits=(0, 1000),
        needs="slg_scale",
        a1111_label="Skip layers",
        other_names="skip_guidance_layers",
    )
    skip_layer_start: float = declare(
        0.01,
        "the share of the steps after which it starts",
        limits=(0, 1),
        needs="slg_scale",
        a1111_label="Skip layer start",
        other_names="skip_layer_guidance_start",
    )
    skip_layer_end: float = declare(
        0.2,
        "that before which it ends",
        limits=(0, 1),
        needs="slg_scale",
        a1111_label="Skip layer end",
        other_names="skip_layer_guidance_stop",
    )
    variation_seed: int = declare(
        0,
        "the seed of the first variation; a negative one draws it at random",
        limits=(-(2**63), 2**64 - 1),
        needs="variation_strength",
        a1111_label="Variation seed",
        a1111_field="subseed",
    )
    variation_strength: float = declare(
        0.0,
        "how far to turn the noise towards that seed's; a batch then keeps its seed",
        limits=(0, 1),
        optional=True,
        a1111_label="Variation seed strength",
        a1111_field="subseed_strength",
    )
    circular: bool = declare(
        False,
        "make a picture that tiles without seams, with SD or SDXL",
        optional=True,
        a1111_label="Tiling",
        a1111_field="tiling",
        other_names="seamless tileable",
    )
    circularx: bool = declare(False, "the same from left to right alone", optional=True, a1111_label="Tiling X")
    circulary: bool = declare(False, "the same from top to bottom alone", optional=True, a1111_label="Tiling Y")
    cache_mode: str = declare(
        "",
        "skip steps by reusing earlier ones, which is faster and lossy",
        choices=CACHES,
        optional=True,
        a1111_label="Cache mode",
    )
    cache_option: str = declare(
        "",
        "that cache's options, as in threshold=0.1,warmup=2",
        optional=True,
        needs="cache_mode",
        a1111_label="Cache option",
    )
