"""What a request's prompts ask for, whatever the family: LoRAs, textual inversions, and the text of each step."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.lora.matching import HIGH_NOISE_TAG, Lora
from sdrt.text.emphasis import parse_emphasis
from sdrt.text.scheduling import Schedule, parse_schedule
from sdrt.text.tags import Strengths, split_lora_tags
from sdrt.weights.embeddings import Embeddings, Mention
from sdrt.weights.named_files import NamedFile, NamedFiles

_LIKE_A_SCHEDULE = re.compile(r"\[[^][:]*+:(?:[^][:]*+:)?0?\.\d++\]")


@dataclass(frozen=True)
class Prompts:
    """The prompt and the negative prompt without their tags, and the files that they name."""

    prompt: str
    negative_prompt: str
    syntax: str
    loras: list[Lora]
    embeddings: list[NamedFile]

    @property
    def files(self) -> list[NamedFile]:
        return [*(lora.file for lora in self.loras), *self.embeddings]

    def schedule(self, steps: int) -> Schedule:
        """Work out the text of each of so many steps."""
        if self.syntax == "a1111":
            return parse_schedule([self.prompt, self.negative_prompt], steps)
        return Schedule([(self.prompt, self.negative_prompt)], [0])

    def notices(self) -> list[str]:
        """Point out a schedule that is not read as one."""
        found = _LIKE_A_SCHEDULE.search(self.prompt) if self.syntax == "prose" else None
        return [f"{found[0]:.80} is read as text; --prompt-syntax a1111 makes it a schedule"] if found else []


def read_prompts(settings: Settings, lora_folder: NamedFiles, embeddings: Embeddings) -> Prompts:
    """Check the prompts' syntax and find the files that they name, before any work."""
    syntax = settings.prompt_syntax
    prompt, tags = split_lora_tags(settings.prompt, syntax)
    negative, misplaced_tags = split_lora_tags(settings.negative_prompt, syntax)
    if misplaced_tags:
        raise SettingError("a LoRA changes the whole model, so its tag belongs in the prompt; use a negative strength")

    prompts = Prompts(prompt, negative, syntax, [], [])
    texts = dict.fromkeys(text for variant in prompts.schedule(settings.steps).variants for text in variant)
    named = dict.fromkeys(file for text in texts for file in _named_embeddings(text, syntax, embeddings))
    loras = [_tagged_lora(name, strengths, lora_folder) for name, strengths in tags.items()]
    return replace(prompts, loras=loras, embeddings=list(named))


def _tagged_lora(name: str, strengths: Strengths, folder: NamedFiles) -> Lora:
    file = folder.find(name.removeprefix(HIGH_NOISE_TAG))
    return Lora(file, strengths.denoiser, strengths.text, has_high_noise_tag=name.startswith(HIGH_NOISE_TAG))


def _named_embeddings(text: str, syntax: str, embeddings: Embeddings) -> Iterator[NamedFile]:
    """Check a text's weights, and yield the files of the textual inversions that it names."""
    pieces = [text] if syntax == "literal" else embeddings.split(text)
    parse_emphasis([piece for piece in pieces if isinstance(piece, str)], syntax)
    for piece in pieces:
        if isinstance(piece, Mention):
            yield from (source.file for source in piece.sources)
