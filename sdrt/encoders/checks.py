"""What is checked of every text encoder. Its `name` is that of its flag."""

import numpy as np

from sdrt.errors import ModelError, NotFiniteError
from sdrt.sampling.noise import Array


def check_vocabulary(name: str, tokens: int, known: int) -> None:
    if tokens > known:
        raise ModelError(
            f"its tokenizer has {tokens} tokens, but {name} knows {known}; give the model's own with --tokenizer"
        )


def check_states(name: str, states: Array) -> None:
    if not np.isfinite(states).all():
        raise NotFiniteError(
            f"the text encoder {name} gave values that are not finite. Its weights may be damaged.", "te"
        )
