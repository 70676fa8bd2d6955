"""Encoding a weighted prompt of any length with CLIP."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sdrt.declarations.settings import Settings
from sdrt.encoders.base import Encoder, PromptEmbeds
from sdrt.errors import NotFiniteError, SettingError
from sdrt.nets.clip import Clip
from sdrt.nets.running import Compile
from sdrt.sampling.noise import Array
from sdrt.text.clip_tokenizer import ClipTokenizer, Rows
from sdrt.text.emphasis import Span, merge_spans


class ClipEncoder(Encoder):
    """CLIP reads a prompt in rows of 75 tokens, whose states are then joined."""

    def __init__(self, name: str, clip: Clip, vocabulary: Mapping[str, Any], compile: Compile) -> None:
        """`name` is clip_l or clip_g."""
        super().__init__(name, clip.config.hidden_size, compile("te", clip, clip, label=name))
        self.tokenizer = ClipTokenizer(vocabulary)
        self.row_length = clip.config.max_position_embeddings
        self._config = clip.config
        self._layers = clip.config.num_hidden_layers + clip.config.pruned_layers
        self.check_vocabulary(self.tokenizer.size, clip.config.vocab_size)

    def check(self, spans: Sequence[Span], settings: Settings) -> None:
        if settings.clip_skip > self._layers:
            raise SettingError(
                f"clip_skip must be at most {self._layers}, the layers of {self.name}; got {settings.clip_skip}"
            )
        self._rows(spans)

    def encode(self, spans: Sequence[Span], skip: int) -> PromptEmbeds:
        """Return the states of the layer that is `skip` from the end, and the pooled vector if there is one."""
        return self.cached(spans, skip, lambda: self._weighted(self._rows(spans), skip))

    def pooled(self, spans: Sequence[Span]) -> Array:
        """Return the pooled vector of the first row's worth of text, without its weights and BREAKs."""
        plain = merge_spans([Span(" " if span.text is None else span.text) for span in spans])
        return self.cached(plain, "pooled", lambda: self._pooled(self._rows(plain).first()))

    def _rows(self, spans: Sequence[Span]) -> Rows:
        return self.tokenizer.rows(spans, self.row_length, self.name)

    def _weighted(self, rows: Rows, skip: int) -> PromptEmbeds:
        states, pooled = self._run_rows(rows, skip)
        if skip == 1 and not np.isfinite(states).all() and np.isfinite(self._run_rows(rows, 2)[0]).all():
            raise NotFiniteError(
                f"the last layer of {self.name} gives values that are not finite, as in some models that were trained "
                "without it. Use --clip-skip 2.",
                "te",
            )
        self.check_finite(states)
        weighted = [weigh_row(row, weights) for row, weights in zip(states, rows.weights, strict=True)]
        return PromptEmbeds(np.concatenate(weighted)[None], pooled)

    def _pooled(self, rows: Rows) -> Array:
        _, pooled = self._run_rows(rows, 1)
        assert pooled is not None
        self.check_finite(pooled)
        return pooled

    def _run_rows(self, rows: Rows, skip: int) -> tuple[Array, Array | None]:
        """Return the states (rows, 77, width) and the pooled vector."""
        is_token = np.ones(rows.ids.shape, np.float32)
        learned = np.zeros((*rows.ids.shape, self.width), np.float32)
        for place, vector in rows.learned.items():
            is_token[place] = 0
            learned[place] = vector
        depth = min(self._layers - skip + 1, self._config.num_hidden_layers)
        states, pooled = self.run(rows.ids, is_token, learned, np.array([rows.end]), depth)
        return np.asarray(states), None if pooled is None else np.asarray(pooled)


def encode_side_by_side(clips: Sequence[ClipEncoder], spans: Sequence[Span], skip: int) -> tuple[Array, list[Array]]:
    """Return several encoders' states side by side, and the pooled vectors that they have."""
    encoded = [clip.encode(spans, skip) for clip in clips]
    # The tokenizers can differ by a few tokens, and so by a row.
    tokens = max(each.states.shape[1] for each in encoded)
    padded = [np.pad(each.states, [(0, 0), (0, tokens - each.states.shape[1]), (0, 0)]) for each in encoded]
    return np.concatenate(padded, 2), [each.pooled for each in encoded if each.pooled is not None]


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
