"""What a request's prompts ask for, whatever the family: LoRAs, embeddings, and the text of each step."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family
from sdrt.lora.matching import Lora
from sdrt.sampling.noise import Array
from sdrt.sampling.predictions import Denoiser
from sdrt.text.emphasis import parse_emphasis
from sdrt.text.scheduling import Schedule, parse_schedule
from sdrt.text.tags import split_lora_tags
from sdrt.weights.embeddings import Embeddings, Mention
from sdrt.weights.named_files import NamedFile, NamedFiles

_LIKE_A_SCHEDULE = re.compile(r"\[[^][:]*+:(?:[^][:]*+:)?0?\.\d++\]")


@dataclass(frozen=True)
class Prompts:
    schedule: Schedule  # of the prompt and the negative prompt, without their tags
    loras: list[Lora]
    embeddings: list[NamedFile]

    @property
    def files(self) -> list[NamedFile]:
        """Every file that they name."""
        return [*(lora.file for lora in self.loras), *self.embeddings]

    def variants(self, settings: Settings) -> list[Settings]:
        """The settings as a family sees them: one for each distinct form that the prompts take."""
        return [
            replace(settings, prompt=prompt, negative_prompt=negative) for prompt, negative in self.schedule.variants
        ]


def read_prompts(settings: Settings, loras: NamedFiles, embeddings: Embeddings) -> Prompts:
    """Check the prompts' syntax and find the files that they name, before any work."""
    syntax = settings.prompt_syntax
    prompt, tags = split_lora_tags(settings.prompt, syntax)
    negative, misplaced = split_lora_tags(settings.negative_prompt, syntax)
    if misplaced:
        raise SettingError("a LoRA changes the whole model, so its tag belongs in the prompt; use a negative strength")
    if syntax == "a1111":
        schedule = parse_schedule([prompt, negative], settings.steps)
    else:
        schedule = Schedule([(prompt, negative)], [0])

    named: list[NamedFile] = []
    for text in dict.fromkeys(text for variant in schedule.variants for text in variant):
        pieces = [text] if syntax == "literal" else embeddings.split(text)
        parse_emphasis([piece for piece in pieces if isinstance(piece, str)], syntax)
        named += [source.file for piece in pieces if isinstance(piece, Mention) for source in piece.sources]
    found = [Lora(loras.find(name), strengths.denoiser, strengths.text) for name, strengths in tags.items()]
    return Prompts(schedule, found, list(dict.fromkeys(named)))


@dataclass
class _ScheduledNetwork:
    """A denoiser's network that runs, at each step, the network of that step's prompts."""

    networks: list[Callable[[Array, float], Array]]
    by_step: list[int]
    step: int = 0

    def __call__(self, x: Array, timestep: float) -> Array:
        return self.networks[self.by_step[min(self.step, len(self.by_step) - 1)]](x, timestep)


def prompted_denoiser(model: Family, settings: Settings, prompts: Prompts, embeddings: Embeddings) -> Denoiser:
    """Encode each distinct prompt once. If there are several, `begin_step` switches among them."""
    variants = prompts.variants(settings)
    if settings.prompt_syntax == "prose" and (found := _LIKE_A_SCHEDULE.search(variants[0].prompt)):
        message = "%.80s is read as text; --prompt-syntax a1111 makes it a schedule"
        logging.getLogger("sdrt").warning(message, found[0])
    denoisers = [model.denoiser(variant, embeddings) for variant in variants]
    if len(denoisers) == 1:
        return denoisers[0]
    return replace(denoisers[0], network=_ScheduledNetwork([x.network for x in denoisers], prompts.schedule.by_step))


def begin_step(denoise: Denoiser, step: int) -> None:
    """Switch to the prompts of this step, counting from 0."""
    if isinstance(denoise.network, _ScheduledNetwork):
        denoise.network.step = step


def for_each_prompt(denoise: Denoiser) -> list[Denoiser]:
    """The denoisers that this one switches among, for a rehearsal. Their texts may differ in length."""
    if isinstance(denoise.network, _ScheduledNetwork):
        return [replace(denoise, network=network) for network in denoise.network.networks]
    return [denoise]
