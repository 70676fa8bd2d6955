"""Encoding a weighted prompt of any length with CLIP."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.checks import check_states, check_vocabulary
from sdrt.errors import NotFiniteError, SettingError
from sdrt.nets.clip import Clip
from sdrt.nets.running import Compile
from sdrt.sampling.noise import Array
from sdrt.text.clip_tokenizer import ClipTokenizer, Rows
from sdrt.text.emphasis import Span, merge_spans


class PromptEncoder:
    weighted = True

    def __init__(self, name: str, clip: Clip, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        """`name` is clip_l or clip_g."""
        self.name = name
        self.width = clip.config.hidden_size
        self._config = clip.config
        self._layers = clip.config.num_hidden_layers + clip.config.pruned_layers
        self._tokenizer = ClipTokenizer(vocabulary)
        check_vocabulary(name, self._tokenizer.size, clip.config.vocab_size)
        self._clip = compile("te", clip, clip, label=name)

    def check(self, spans: Sequence[Span], settings: Settings) -> None:
        if settings.clip_skip > self._layers:
            raise SettingError(
                f"clip_skip must be at most {self._layers}, the layers of {self.name}; got {settings.clip_skip}"
            )
        self._rows(spans)

    def __call__(self, spans: Sequence[Span], skip: int) -> tuple[Array, Array | None]:
        """The states (1, tokens, width) of the layer that is `skip` from the end, and the pooled vector if any."""
        rows = self._rows(spans)
        states, pooled = self._run(rows, skip)
        if skip == 1 and not np.isfinite(states).all() and np.isfinite(self._run(rows, 2)[0]).all():
            raise NotFiniteError(
                f"the last layer of {self.name} gives values that are not finite, as in some models that were trained "
                "without it. Use --clip-skip 2.",
                "te",
            )
        check_states(self.name, states)
        weighted = [weigh_row(row, weights) for row, weights in zip(states, rows.weights, strict=True)]
        return np.concatenate(weighted)[None], pooled

    def pooled(self, spans: Sequence[Span]) -> Array:
        """The pooled vector of the first row's worth of text, without its weights and BREAKs."""
        plain = merge_spans([Span(" " if span.text is None else span.text) for span in spans])
        _, pooled = self._run(self._rows(plain).first(), 1)
        assert pooled is not None
        check_states(self.name, pooled)
        return pooled

    def _rows(self, spans: Sequence[Span]) -> Rows:
        return self._tokenizer.rows(spans, self._config.max_position_embeddings, self.name)

    def _run(self, rows: Rows, skip: int) -> tuple[Array, Array | None]:
        keep = np.ones(rows.ids.shape, np.float32)
        learned = np.zeros((*rows.ids.shape, self.width), np.float32)
        for place, vector in rows.learned.items():
            keep[place] = 0
            learned[place] = vector
        depth = min(self._layers - skip + 1, self._config.num_hidden_layers)
        states, pooled = self._clip(rows.ids, keep, learned, np.array([rows.end]), depth)
        return np.asarray(states), None if pooled is None else np.asarray(pooled)


def weigh_row(states: Array, weights: Array) -> Array:
    """Scale each token's state by its weight, and then all of them to restore their mean, as A1111 does.

    A mean near 0, as CLIP-G's often is, would magnify or flip the whole row. So the mean is left as it falls wherever
    restoring it would change the row more than the weights did.
    """
    weighted = states * weights[:, None]
    if not weighted.mean():
        return weighted
    ratio = states.mean() / weighted.mean()
    correction = abs(ratio - 1) * np.linalg.norm(weighted)
    is_modest = ratio > 0 and correction <= np.linalg.norm(weighted - states) * 1.01  # equal if all weights are
    return weighted * ratio if is_modest else weighted
