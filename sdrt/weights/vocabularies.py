"""Reading vocabularies from transformers' files and llama.cpp's headers.

Byte pairs have `vocab`, `merges` and perhaps a pattern for `words`,
and unigrams have `pieces` and perhaps a `charsmap`. `added` gives the ids of tokens that are never split.
"""

import base64
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sdrt.errors import ModelError
from sdrt.graph.weight import stored_bytes
from sdrt.weights.checkpoint import Part
from sdrt.weights.files import read_json, read_small_file

_CONTROL = 3  # these two are llama.cpp's types of token
_USER_DEFINED = 4


def read_vocabulary(path: Path) -> dict[str, Any]:
    """Read a tokenizer's folder or its tokenizer.json. The result may also have a `pad_token`."""
    folder = path if path.is_dir() else path.parent
    settings = _read_settings(folder)
    try:
        if not path.is_dir():
            vocabulary = _from_tokenizer_json(read_json(path))
        elif (folder / "tokenizer.json").exists():
            vocabulary = _from_tokenizer_json(read_json(folder / "tokenizer.json"))
        else:
            vocabulary = _from_vocab_and_merges(folder, settings)
    except (AttributeError, KeyError, OSError, TypeError, ValueError):
        raise ModelError(
            f"{path} is not a tokenizer. Give a folder with tokenizer.json, or vocab.json and merges.txt."
        ) from None
    if pad := settings.get("pad_token"):
        vocabulary["pad_token"] = pad.get("content") if isinstance(pad, dict) else pad
    return vocabulary


def _read_settings(folder: Path) -> dict[str, Any]:
    """Merge the settings that are not empty. The map of special tokens has the last word."""
    settings: dict[str, Any] = {}
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (folder / name).exists():
            settings |= {key: value for key, value in read_json(folder / name).items() if value}
    return settings


def _from_vocab_and_merges(folder: Path, settings: Mapping[str, Any]) -> dict[str, Any]:
    if not (folder / "merges.txt").exists():
        raise FileNotFoundError
    lines = re.split("\r?\n", read_small_file(folder / "merges.txt").decode("utf-8-sig"))
    merges = [line for line in lines if line and not line.startswith("#version")]
    added = {}
    if (folder / "added_tokens.json").exists():
        added = read_json(folder / "added_tokens.json")
    vocab = read_json(folder / "vocab.json")
    for token_id, token in settings.get("added_tokens_decoder", {}).items():
        added[token["content"]] = int(token_id)
    return {"merges": merges, "vocab": vocab, "added": added}


def _from_tokenizer_json(content: Mapping[str, Any]) -> dict[str, Any]:
    model = content["model"]
    added = {token["content"]: token["id"] for token in content.get("added_tokens", ())}
    if isinstance(model["vocab"], dict):  # byte pairs
        merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        return {"vocab": model["vocab"], "merges": merges, "added": added, **_words(content.get("pre_tokenizer") or {})}
    charsmap = _find_charsmap(content.get("normalizer") or {})
    return {"pieces": model["vocab"], "charsmap": charsmap, "added": added}


def _words(pre_tokenizer: Mapping[str, Any]) -> dict[str, str]:
    for step in pre_tokenizer.get("pretokenizers", ()):
        if step.get("behavior") == "Isolated" and "Regex" in step["pattern"]:
            return {"words": step["pattern"]["Regex"]}
    return {}


def _find_charsmap(normalizer: Mapping[str, Any]) -> Any:
    """Find SentencePiece's table in a normalizer, which may be a sequence of them."""
    for step in normalizer.get("normalizers", [normalizer]):
        if charsmap := step.get("precompiled_charsmap"):
            return charsmap
    return None


def header_of(encoder: Part) -> dict[str, Any]:
    """Return an encoder's header. ComfyUI's Mistral has its tekken.json as a tensor, which becomes llama.cpp's keys."""
    if "tekken_model" not in encoder.tensors:
        return encoder.metadata
    from gguf.vocab import bytes_to_unicode

    try:
        tekken = json.loads(stored_bytes(encoder.tensors["tekken_model"]).tobytes())
        special = {token["rank"]: token["token_str"] for token in tekken["special_tokens"]}
        reserved = range(min(tekken["config"]["default_num_special_tokens"], len(tekken["vocab"])))
        entries = tekken["vocab"][: tekken["config"]["default_vocab_size"] - len(reserved)]
        letters = bytes_to_unicode()
        tokens = [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(letters) for entry in entries]
    except (KeyError, RecursionError, TypeError, ValueError):
        raise ModelError("the vocabulary in its text encoder is damaged. Download that file again.") from None
    return {
        "tokenizer.ggml.tokens": [special.get(i, f"<SPECIAL_{i}>") for i in reserved] + tokens,
        "tokenizer.ggml.token_type": [_CONTROL] * len(reserved),
        "tokenizer.ggml.merges": _merges(tokens),
    }


def _merges(tokens: Sequence[str]) -> list[str]:
    """List the ways to make each token of two others, with the tokens in the order of their ranks."""
    ranks = {token: rank for rank, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        pairs = [(token[:i], token[i:]) for i in range(1, len(token)) if token[:i] in ranks and token[i:] in ranks]
        merges += [" ".join(pair) for pair in sorted(pairs, key=lambda pair: (ranks[pair[0]], ranks[pair[1]]))]
    return merges


def embedded_vocabulary(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Read the vocabulary in the header of one of llama.cpp's GGUFs. Empty if the file has none."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = fields.get("tokens")
    if not tokens:
        return {}
    added = {}
    for token_id, token_type in enumerate(fields.get("token_type", ())):
        if token_type in (_CONTROL, _USER_DEFINED):
            added[tokens[token_id]] = token_id

    if "merges" in fields:
        vocab = {token: token_id for token_id, token in enumerate(tokens)}
        return {"vocab": vocab, "merges": fields["merges"], "added": added}
    charsmap = bytes(byte & 255 for byte in fields.get("precompiled_charsmap", ()))  # they may be signed
    pieces = list(zip(tokens, fields["scores"], strict=True))
    return {"pieces": pieces, "charsmap": base64.b64encode(charsmap).decode(), "added": added}
