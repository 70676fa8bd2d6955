"""Encoding a weighted prompt of any length with CLIP."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from sdrt.errors import SettingError
from sdrt.families.encoder_checks import check_states, check_vocabulary
from sdrt.families.running import Compile
from sdrt.nets.clip import Clip
from sdrt.sampling.noise import Array
from sdrt.text.clip_tokenizer import ClipTokenizer
from sdrt.text.subwords import plain_text
from sdrt.weights.named_files import Embeddings


class PromptEncoder:
    def __init__(self, name: str, clip: Clip, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        """`name` is clip_l or clip_g."""
        self._name, self._config, self._tokenizer = name, clip.config, ClipTokenizer(vocabulary)
        check_vocabulary(name, self._tokenizer.size, clip.config.vocab_size)
        self._clip = compile("te", clip, clip, label=name)

    def pooled(self, prompt: str, embeddings: Embeddings) -> Array:
        """Of the first row's worth of text, which is all that it reads."""
        text = re.sub(r"[][()\\]", r"\\\g<0>", plain_text(prompt))
        pooled = self(text, 1, embeddings)[1]
        assert pooled is not None
        return pooled

    def __call__(self, prompt: str, skip: int, embeddings: Embeddings) -> tuple[Array, Array | None]:
        """The states (1, tokens, width) of the layer that is `skip` from the end, and the pooled vector if any."""
        c = self._config
        if skip > (layers := c.num_hidden_layers + c.pruned_layers):
            raise SettingError(f"clip_skip must be at most {layers}, the layers of {self._name}; got {skip}")
        rows = self._tokenizer.rows(
            prompt,
            c.max_position_embeddings,
            embeddings.names(),
            lambda x: embeddings.vectors(x, self._name, c.hidden_size),
        )
        keep, learned = np.ones(rows.ids.shape, np.float32), np.zeros((*rows.ids.shape, c.hidden_size), np.float32)
        for place, vector in rows.learned.items():
            keep[place], learned[place] = 0, vector
        result, pooled = self._clip(
            rows.ids, keep, learned, np.array([rows.end]), min(layers - skip + 1, c.num_hidden_layers)
        )

        states = np.asarray(result)
        check_states(self._name, states)
        for row, weights in zip(states, rows.weights, strict=True):
            before = row.mean()
            row *= weights[:, None]
            row *= before / row.mean() if row.mean() else 1  # A1111 keeps each row's mean
        return states.reshape(1, -1, c.hidden_size), None if pooled is None else np.asarray(pooled)
