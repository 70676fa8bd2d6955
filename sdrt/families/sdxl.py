"""SDXL (Podell and others, 2023): two text encoders, and the picture's size as a further condition."""

from collections.abc import Iterator
from typing import ClassVar, cast

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.spans import read_spans
from sdrt.families.sd import Conditions, Sd1
from sdrt.nets.clip import Clip
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.embeddings import Embeddings


class Sdxl(Sd1):
    name = "sdxl"
    flags: ClassVar = {**Sd1.flags, "text_encoder_2": "clip_g"}
    own_defaults: ClassVar = {"steps": 25, "cfg_scale": 5, "clip_skip": 2}

    @staticmethod
    def clips(checkpoint: Checkpoint) -> dict[str, Clip]:
        return {
            "text_encoder": Clip(checkpoint.parts["text_encoder"].config, normed=False),
            "text_encoder_2": Clip(checkpoint.parts["text_encoder_2"].config, normed=False, projected=True),
        }

    def mismatches(self) -> Iterator[str]:
        yield from super().mismatches()
        c, clip = self.unet.config, cast(Clip, self.networks["text_encoder_2"])
        needed = (c.projection_class_embeddings_input_dim or 0) - 6 * (c.addition_time_embed_dim or 0)
        if "text_encoder_2" in self.present and (pooled := clip.config.projection_dim) != needed:
            yield f"its pooled text is {pooled} wide, but its unet needs {needed}; check --clip_g"

    def conditions(self, prompt: str, settings: Settings, embeddings: Embeddings) -> Conditions:
        spans = read_spans(prompt, settings, embeddings, self.encoders)
        (first, _), (second, pooled) = (encode(spans, settings.clip_skip) for encode in self.encoders)
        assert pooled is not None
        # The two tokenizers can differ by a few tokens, and so by a row.
        tokens = max(first.shape[1], second.shape[1])
        context = np.concatenate([np.pad(x, [(0, 0), (0, tokens - x.shape[1]), (0, 0)]) for x in (first, second)], 2)
        size = settings.height, settings.width
        sizes = np.array([[*size, 0, 0, *size]], np.float32)  # the original's, the crop's corner, and the target's
        return {"context": context, "pooled": pooled, "sizes": sizes}

    def negative_conditions(self, positive: Conditions, settings: Settings, embeddings: Embeddings) -> Conditions:
        if settings.negative_prompt.strip() or not self.scheduler_config.get("force_zeros_for_empty_prompt", True):
            return super().negative_conditions(positive, settings, embeddings)
        return positive | {key: np.zeros_like(positive[key]) for key in ("context", "pooled")}
