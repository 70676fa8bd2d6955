"""What to write in place of a name that is misspelt, or is another tool's."""

import difflib
import re
from collections.abc import Collection, Iterable

from sdrt.declarations.parts import ADD_ONS, FOLDERS, MODEL_OPTIONS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError

# Each list holds the names of one argument: ours, then those of diffusers, A1111, ComfyUI, OpenAI and common habit.
_SYNONYMS = [
    [declared.name, *declared.a1111_field.split(), *declared.other_names.split()]
    for declared in (SETTINGS | PICTURES | MODEL_OPTIONS | ADD_ONS | FOLDERS).values()
]
_SYNONYMS += [  # of the arguments that only Python has
    ["callback", "callback_on_step_end"],
    ["loras", "lora", "lora_name", "lora_path", "lora_scale", "lora_weights", "cross_attention_kwargs"],
    ["output_type", "return_latents"],
]

# Names that no single setting stands for.
_REMEDIES = {
    "size resolution image_size dimensions aspect_ratio aspect": "Give width and height",
    "lora loras lora_name lora_path lora_scale lora_weight lora_weights lora_strength cross_attention_kwargs": (
        "Name a LoRA in the prompt, as in <lora:name:0.8>"
    ),
    "embedding embeddings textual_inversion": "Name an embedding in the prompt, and give its folder with --embd-dir",
    "model model_name checkpoint ckpt vae refiner refiner_checkpoint": (
        "A model and its parts are chosen when it is loaded, so remove it"
    ),
    "controlnet control_net ip_adapter upscale upscaler upscale_model taesd": (
        "That network is chosen when the model is loaded, so remove it"
    ),
    "prompt_2 negative_prompt_2": "Every text encoder reads the same prompt, so remove it",
    "latents prompt_embeds": "Only Python's generate takes that",
    "max_sequence_length guess_mode pag_scale": "sdrt has nothing like it, so remove it",
}

_LIKE_A_KNOWN_NAME = 0.75  # one wrong letter in four
_LIKE_ANOTHER_NAME = 0.9


def advice(name: str, known: Collection[str]) -> str | None:
    """Say what to write for `name`, which is not among the `known`. None if it is like no setting.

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


def refuse_unknown_options(names: Iterable[str], known: Collection[str]) -> None:
    """Raise for a keyword argument that is not among the `known`."""
    for name in names:
        if name not in known:
            remedy = advice(name, known) or f"The options are {', '.join(known)}."
            raise SettingError(f"there is no option {name!r}. {remedy}")


def _advice_for_other_names(spelt: dict[str, str]) -> dict[str, str]:
    """Map the letters of each name in the tables above to its advice. `spelt` has the known names, by their letters."""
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
