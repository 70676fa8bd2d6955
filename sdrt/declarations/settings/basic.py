"""The settings that every picture has."""

from dataclasses import dataclass

from sdrt.declarations.limits import MAX_BATCH, MAX_SIDE, MAX_STEPS
from sdrt.declarations.table import declare
from sdrt.sampling.noise import GENERATORS
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.solvers import SOLVERS
from sdrt.text.emphasis import SYNTAXES

_MODELS = "the model's"


@dataclass(frozen=True, kw_only=True)
class BasicSettings:
    prompt: str = declare(
        "",
        "what to draw; it may hold (weights:1.3) and <lora:name:0.8>",
        short_flag="-p",
        other_names="prompts positive positive_prompt pos_prompt",
    )
    negative_prompt: str = declare(
        "",
        "what to steer away from",
        short_flag="-n",
        other_names="negative negatives neg neg_prompt uncond_prompt",
    )
    prompt_syntax: str = declare(
        "prose",
        "how brackets in a prompt are read",
        usual="a1111 for SD and SDXL, otherwise prose",
        choices=SYNTAXES,
    )
    width: int = declare(
        512,
        "in pixels; rounded up to what the model can make",
        usual=_MODELS,
        short_flag="-W",
        limits=(1, MAX_SIDE),
        other_names="w image_width",
    )
    height: int = declare(
        512,
        "in pixels; rounded up likewise",
        usual=_MODELS,
        short_flag="-H",
        limits=(1, MAX_SIDE),
        other_names="h image_height",
    )
    steps: int = declare(
        20,
        "denoising steps",
        usual=_MODELS,
        limits=(1, MAX_STEPS),
        a1111_label="Steps",
        other_names="num_inference_steps inference_steps num_steps n_steps sampling_steps ddim_steps",
    )
    cfg_scale: float = declare(
        7.0,
        "classifier-free guidance; 1 or 0 turns it off",
        usual=_MODELS,
        limits=(-1000, 1000),
        a1111_label="CFG scale",
        other_names="cfg guidance_scale true_cfg_scale txt_cfg",
    )
    guidance: float = declare(
        3.5,
        "the guidance that FLUX.1 dev takes as an input",
        limits=(-1000, 1000),
        a1111_label="Distilled CFG Scale",
        a1111_field="distilled_cfg_scale",
        other_names="distilled_guidance flux_guidance embedded_guidance",
    )
    flow_shift: float = declare(
        0,
        "how much a flow model dwells on high noise; for FLUX, its logarithm",
        usual=_MODELS,
        limits=(0, 100),
        optional=True,
        a1111_label="Flow shift",
        other_names="shift",
    )
    seed: int = declare(
        42,
        "that of the first picture; a negative one draws it at random",
        short_flag="-s",
        limits=(-(2**63), 2**64 - 1),
        a1111_label="Seed",
        other_names="seeds generator noise_seed random_seed manual_seed",
    )
    batch_count: int = declare(
        1,
        "how many pictures; each takes the next seed",
        short_flag="-b",
        limits=(1, MAX_BATCH),
        a1111_field="n_iter",
        other_names="n batch_size num_images_per_prompt num_images num_outputs n_samples num_samples batch",
    )
    sampling_method: str = declare(
        "euler",
        "the sampler",
        usual=_MODELS,
        choices=SOLVERS,
        other_names="sampler_name sampler sampler_index sample_method solver",
    )
    scheduler: str = declare(
        "discrete",
        "the schedule of noise levels",
        usual="the sampler's own, or else the model's",
        choices=SCHEDULES,
        other_names="schedule schedule_type",
    )
    clip_skip: int = declare(
        -1,
        "use CLIP's layer that is this far from its end",
        usual="1 for SD 1, otherwise 2",
        limits=(-1000, 1000),
        optional=True,
        a1111_label="Clip skip",
        other_names="clip_stop_at_last_layers",
    )
    strength: float = declare(
        0.75,
        "how much of the input picture to redo",
        limits=(0, 1),
        needs="init_img",
        a1111_label="Denoising strength",
        a1111_field="denoising_strength",
        other_names="denoise denoising prompt_strength",
    )
    rng: str = declare(
        "cuda",
        "whose noise to repeat; none needs a GPU",
        choices=GENERATORS,
        other_names="randn_source",
    )
    sampler_rng: str = declare(
        "cuda",
        "the same for the noise that is added during sampling",
        usual="as rng",
        choices=GENERATORS,
    )
