"""What to write in place of a name that is misspelt, or is another tool's."""

import difflib
import inspect
import re
from collections.abc import Callable, Collection, Iterable

from sdrt.errors import SettingError

# Each line holds the names of one setting: ours, then those of diffusers, A1111, ComfyUI, OpenAI and common habit.
_SYNONYMS = [
    line.split()
    for line in (
        "prompt prompts positive positive_prompt pos_prompt",
        "negative_prompt negative negatives neg neg_prompt uncond_prompt",
        "width w image_width",
        "height h image_height",
        "steps num_inference_steps inference_steps num_steps n_steps sampling_steps ddim_steps",
        "cfg_scale cfg guidance_scale true_cfg_scale txt_cfg",
        "guidance distilled_cfg_scale distilled_guidance flux_guidance embedded_guidance",
        "flow_shift shift timestep_shift",
        "seed seeds generator noise_seed random_seed manual_seed",
        "batch_count n batch_size n_iter num_images_per_prompt num_images num_outputs n_samples num_samples batch",
        "sampling_method sampler_name sampler sampler_index sample_method solver",
        "scheduler schedule schedule_type",
        "clip_skip clip_stop_at_last_layers",
        "strength denoising_strength denoise denoising prompt_strength",
        "init_img init_images image init_image input_image source_image img",
        "mask mask_image image_mask inpaint_mask",
        "rng randn_source",
        "progress callback callback_on_step_end",
        "type dtype torch_dtype weight_type",
        "lora_model_dir lora_dir lora_folder",
        "embd_dir embeddings_dir embedding_dir",
    )
]

# Names that no single setting stands for.
_REMEDIES = {
    "size resolution image_size dimensions aspect_ratio aspect": "Give width and height",
    "lora loras lora_name lora_path lora_scale lora_weight lora_weights lora_strength cross_attention_kwargs": (
        "Name a LoRA in the prompt, as in <lora:name:0.8>"
    ),
    "embedding embeddings textual_inversion": "Name an embedding in the prompt, and give its folder with --embd-dir",
    "model model_name checkpoint ckpt vae": "A model and its parts are chosen when it is loaded, so remove it",
    "prompt_2 negative_prompt_2": "Every text encoder reads the same prompt, so remove it",
    "eta sigmas timesteps latents guidance_rescale max_sequence_length subseed controlnet control_image refiner "
    "hires upscale": "sdrt has nothing like it, so remove it",
}

_LIKE_A_KNOWN_NAME = 0.75  # one wrong letter in four
_LIKE_ANOTHER_NAME = 0.9


def advice(name: str, known: Collection[str]) -> str | None:
    """A sentence that says what to write for `name`, which is not among the `known`. None if it is like no setting.

    The known names may be those of Python, of a route, or of flags: case, dashes and underscores do not count.
    """
    spelt = {_letters(each): each for each in known}
    others = _advice_for_other_names(spelt)
    letters = _letters(name[:100])
    if letters in spelt:
        return f"Write {spelt[letters]}."
    if letters in others:
        return others[letters]
    if near := difflib.get_close_matches(letters, spelt, 1, _LIKE_A_KNOWN_NAME):
        return f"Write {spelt[near[0]]}."
    if near := difflib.get_close_matches(letters, others, 1, _LIKE_ANOTHER_NAME):
        return others[near[0]]
    return None


def refuse_unknown_options(names: Iterable[str], *takers: Callable[..., object]) -> None:
    """Raise for a keyword argument that none of these functions takes by name alone."""
    parameters = [parameter for taker in takers for parameter in inspect.signature(taker).parameters.values()]
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    for name in names:
        if name not in known:
            remedy = advice(name, known) or f"The options are {', '.join(known)}."
            raise SettingError(f"there is no option {name!r}. {remedy}")


def _advice_for_other_names(spelt: dict[str, str]) -> dict[str, str]:
    """For the letters of each name in the tables above. `spelt` has the known names, by their letters."""
    found = {_letters(name): f"{remedy}." for names, remedy in _REMEDIES.items() for name in names.split()}
    for synonyms in _SYNONYMS:
        names = [_letters(name) for name in synonyms]
        if usable := [spelt[name] for name in names if name in spelt]:
            found |= dict.fromkeys(names, f"Write {usable[0]}.")
    if "cfgscale" in spelt and "guidance" in spelt:  # diffusers has one name for the two
        found["guidancescale"] = f"Write {spelt['cfgscale']}, or {spelt['guidance']} for FLUX.1 dev's own guidance."
    return found


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
