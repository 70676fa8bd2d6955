"""The table of settings. A field that is added here reaches the command line, Python, batches, routes and records."""

from dataclasses import dataclass

from sdrt.declarations.table import declare, table_of
from sdrt.sampling.caches import CACHES
from sdrt.sampling.noise import GENERATORS
from sdrt.sampling.schedules import SCHEDULES
from sdrt.sampling.solvers import SOLVERS
from sdrt.sampling.upscalers import UPSCALERS
from sdrt.text.emphasis import SYNTAXES

MAX_SIDE = 16384
MAX_PIXELS = 8192 * 8192
MAX_STEPS = 1000
MAX_BATCH = 100_000
MAX_PROMPT = 50_000  # characters

_MODELS = "the model's"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What a generation is asked for. A family gets them complete: the model's defaults stand for those left out."""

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
        a1111_field="distilled_cfg_scale",
        other_names="distilled_guidance flux_guidance embedded_guidance",
    )
    flow_shift: float = declare(
        0,
        "how much a flow model dwells on high noise; for FLUX, its logarithm",
        usual=_MODELS,
        limits=(0, 100),
        optional=True,
        other_names="shift timestep_shift",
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

    hires: bool = declare(
        False,
        "hires fix: enlarge the picture, and redraw it in a second pass",
        optional=True,
        a1111_field="enable_hr",
        other_names="hires_fix highres_fix",
    )
    hires_scale: float = declare(
        2.0,
        "how much to enlarge it, unless a size is given",
        limits=(1, 16),
        optional=True,
        needs="hires",
        a1111_label="Hires upscale",
        a1111_field="hr_scale",
    )
    hires_width: int = declare(
        0,
        "the enlarged width; alone, it keeps the proportions",
        limits=(0, MAX_SIDE),
        optional=True,
        needs="hires",
        a1111_field="hr_resize_x",
    )
    hires_height: int = declare(
        0,
        "the enlarged height, likewise",
        limits=(0, MAX_SIDE),
        optional=True,
        needs="hires",
        a1111_field="hr_resize_y",
    )
    hires_upscaler: str = declare(
        "Latent",
        "how to enlarge it",
        choices=UPSCALERS,
        needs="hires",
        a1111_label="Hires upscaler",
        a1111_field="hr_upscaler",
    )
    hires_steps: int = declare(
        0,
        "the steps of the second pass",
        usual="as steps",
        limits=(0, MAX_STEPS),
        optional=True,
        needs="hires",
        a1111_label="Hires steps",
        a1111_field="hr_second_pass_steps",
    )
    hires_denoising_strength: float = declare(
        0.7,
        "how much of the enlarged picture to redo",
        limits=(0.01, 1),
        needs="hires",
        a1111_label="Hires denoising strength",
        other_names="hires_strength",
    )
    refiner_switch_at: float = declare(
        0.8,
        "the share of the timesteps after which the refiner takes over; 1 leaves it out",
        limits=(0, 1),
        optional=True,
        needs="refiner",
        a1111_label="Refiner switch at",
        other_names="denoising_end denoising_start high_noise_frac",
    )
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

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.batch_count)


SETTINGS = table_of(Settings)
