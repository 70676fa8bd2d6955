"""Encoding a prompt, and any pictures in it, with Qwen2.5-VL or Qwen3-VL."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sdrt.encoders.llm import LlmEncoder
from sdrt.encoders.subword import BUCKET, key_mask
from sdrt.nets.decoder import Decoder, Placement
from sdrt.nets.positions import Positions, grid
from sdrt.nets.running import Compile
from sdrt.nets.vision_tower import VisionTower
from sdrt.sampling.noise import Array
from sdrt.text.emphasis import Span
from sdrt.text.subwords import Tokens

DESCRIBE_IMAGE = (  # the preamble of Qwen-Image and Krea 2
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n"
)
AFTER_PREAMBLE = "{}<|im_end|>\n<|im_start|>assistant\n"
_PICTURE = "<|vision_start|>{}<|vision_end|>"
_SLOT = "<|image_pad|>"


class QwenVlEncoder(LlmEncoder):
    """Its template starts with a `preamble`, whose states are left out."""

    def __init__(
        self,
        network: Decoder,
        vocabulary: Mapping[str, Any],
        compile: Compile,
        template: str,
        preamble: str = "",
        weighted: bool = True,
        tower: VisionTower | None = None,
        label: Callable[[int], str] = str,
    ) -> None:
        """`label` gives the text before a picture, from its number."""
        super().__init__(network, vocabulary, compile, preamble + template, weighted, function=network.placed)
        self.skipped = len(self.tokenizer.encode([], preamble).ids)
        self._tower = tower
        self._label = label
        if tower:
            self._see = compile("te", tower, tower, wide=True, label="llm_vision")

    def states(self, spans: Sequence[Span], depths: Sequence[int], pictures: Sequence[Array] = ()) -> Array:
        """Return the states after each of these numbers of layers, side by side.

        `pictures` are (3, height, width), from -1 to 1, and come before the prompt.
        """
        self.warn_of_weights(spans)
        digests = [(pixels.shape, hashlib.sha256(pixels.tobytes()).digest()) for pixels in pictures]
        return self.cached(spans, (*depths, *digests), lambda: self._states_with(spans, depths, pictures))

    def padded_states(self, spans: Sequence[Span], depths: Sequence[int], multiple: int) -> Array:
        """Do as `states` does, and pad to a `multiple`. The padding is at position 1, and sees only the prompt."""

        def encode() -> Array:
            tokens = self.tokens(spans)
            count = len(tokens.ids)
            numbers = np.arange(count + -count % multiple)
            positions = np.where(numbers < count, numbers, 1)[:, None].repeat(3, 1)
            mask = key_mask(count, len(numbers))
            padding = [self.pad] * (len(numbers) - count)
            return self.weighted_states(tokens, padding, mask, self._placement(positions, []), *depths)

        return self.cached(spans, (*depths, multiple), encode)

    def slots(self, grids: Sequence[tuple[int, int]]) -> list[slice]:
        """Say which states stand for pictures with so many rows and columns of tokens."""
        slots = self._slots(self._tokens_with([], grids), grids)
        return [slice(slot.start - self.skipped, slot.stop - self.skipped) for slot in slots]

    def _tokens_with(self, spans: Sequence[Span], grids: Sequence[tuple[int, int]]) -> Tokens:
        marks = [self._label(i) + _PICTURE.format(_SLOT * rows * columns) for i, (rows, columns) in enumerate(grids, 1)]
        return self.tokenizer.encode(spans, self.template.replace("{}", "".join(marks) + "{}"), self.name)

    def _slots(self, tokens: Tokens, grids: Sequence[tuple[int, int]]) -> list[slice]:
        slots = [slice(0, 0)]
        for rows, columns in grids:
            start = tokens.ids.index(self.tokenizer.id_of(_SLOT), slots[-1].stop)
            slots.append(slice(start, start + rows * columns))
        return slots[1:]

    def _states_with(self, spans: Sequence[Span], depths: Sequence[int], pictures: Sequence[Array]) -> Array:
        side = self._tower.config.token_side if self._tower else 1
        grids = [(pixels.shape[1] // side, pixels.shape[2] // side) for pixels in pictures]
        tokens = self._tokens_with(spans, grids)
        slots = self._slots(tokens, grids)
        count = len(tokens.ids)
        length = count + -count % BUCKET

        layers = len(self._tower.deepstack) if self._tower and pictures else 0
        additions = np.zeros((layers, length, self.width), np.float32)
        for slot, pixels in zip(slots, pictures, strict=True):
            vectors, *features = map(np.asarray, self._see(pixels))
            tokens.learned.update(enumerate(vectors, slot.start))
            for addition, feature in zip(additions, features, strict=True):
                addition[slot] = feature

        placement = self._placement(_positions(length, slots, grids), list(additions))
        states = self.weighted_states(tokens, [self.pad] * (length - count), None, placement, *depths)
        return states[:, self.skipped : count]

    def _placement(self, positions: Positions, additions: list[Array]) -> Placement:
        """Share RoPE's frequencies among the three axes: in runs, or for Qwen3-VL in turn."""
        config = self.network.config
        pairs = np.arange(config.head_size // 2)
        axes = np.repeat(range(3), config.rope_sections)
        if config.kind == "qwen3_vl":
            axes = np.where(pairs // 3 < np.array(config.rope_sections)[pairs % 3], pairs % 3, 0)
        angles: NDArray[Any] = positions[:, None, axes] * config.rope_theta ** -(pairs / len(pairs))
        return Placement(np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32), additions)


def _positions(length: int, slots: Sequence[slice], grids: Sequence[tuple[int, int]]) -> Positions:
    """Text counts up on all three axes. A picture counts its rows and columns on from there."""
    positions = np.arange(length)[:, None].repeat(3, 1)
    for slot, (rows, columns) in zip(slots, grids, strict=True):
        positions[slot] = positions[slot.start] + grid(0, range(rows), range(columns))
        positions[slot.stop :] -= rows * columns - max(rows, columns)
    return positions
