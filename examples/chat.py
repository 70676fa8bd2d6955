"""Chat with a Llama model that speaks ChatML, such as SmolLM2, from llama.cpp's GGUF: python chat.py FILE"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import sdrt
from sdrt import Tensor, nn, ops

START, END = "<|im_start|>", "<|im_end|>"


class Block(nn.Module):
    def __init__(self, config: dict[str, Any], context: int, device: str | None) -> None:
        width, hidden = config["embedding_length"], config["feed_forward_length"]
        self.head_size, kv_heads = width // config["attention.head_count"], config["attention.head_count_kv"]
        self.attn_norm, self.ffn_norm = (nn.RMSNorm(width, config["attention.layer_norm_rms_epsilon"]) for _ in "12")
        self.attn_q, self.attn_output = (nn.Linear(width, width, bias=False) for _ in "12")
        self.attn_k, self.attn_v = (nn.Linear(width, kv_heads * self.head_size, bias=False) for _ in "12")
        self.ffn_gate, self.ffn_up = (nn.Linear(width, hidden, bias=False) for _ in "12")
        self.ffn_down = nn.Linear(hidden, width, bias=False)
        self.cache = sdrt.KVCache(context, kv_heads, self.head_size, device)

    def __call__(self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        normed = self.attn_norm(x)
        q, k, v = (
            layer(normed).reshape(len(x), -1, self.head_size) for layer in (self.attn_q, self.attn_k, self.attn_v)
        )
        q, k = (ops.rope(each, cos, sin, interleaved=True) for each in (q, k))  # llama.cpp orders the rows for this
        x = x + self.attn_output(self.cache.attend(q, k, v, position).reshape(x.shape))
        normed = self.ffn_norm(x)
        return x + self.ffn_down(ops.silu(self.ffn_gate(normed)) * self.ffn_up(normed))


class Llama(nn.Module):
    def __init__(self, weights: Any, context: int, device: str | None = None) -> None:
        config = {key.removeprefix("llama."): value for key, value in weights.metadata.items()}
        self.context = context
        words, width = weights["token_embd.weight"].shape
        self.token_embd = nn.Embedding(words, width)
        self.blk = [Block(config, context, device) for _ in range(config["block_count"])]
        self.output_norm = nn.RMSNorm(width, config["attention.layer_norm_rms_epsilon"])
        self.output = nn.Linear(width, words, bias=False)
        pairs = self.blk[0].head_size // 2
        self.frequencies = config["rope.freq_base"] ** (-np.arange(pairs) / pairs)
        self.load({"output.weight": weights["token_embd.weight"]} | weights, strict=True)  # small models tie the two

    def __call__(self, ids: Tensor, position: Tensor) -> Tensor:
        """Read the tokens that follow the first `position`, and return the logits of the next."""
        angles = (position + ops.arange(len(ids))).astype("f32")[:, None, None] * self.frequencies
        x, cos, sin = self.token_embd(ids), ops.cos(angles), ops.sin(angles)
        for block in self.blk:
            x = block(x, position, cos, sin)
        return self.output(self.output_norm(x[-1:]))[0]


class Chat:
    def __init__(self, path: str, context: int = 2048, temperature: float = 0.7, seed: int | None = None) -> None:
        weights = sdrt.load_weights(path)
        header = weights.metadata
        if (header.get("general.architecture"), header.get("tokenizer.ggml.pre")) != ("llama", "smollm"):
            sys.exit(f"{path} is not a Llama model with SmolLM's tokenizer. Try SmolLM2-135M-Instruct.")
        vocabulary = {token: number for number, token in enumerate(header["tokenizer.ggml.tokens"])}
        merges = [tuple(pair.split(" ")) for pair in header["tokenizer.ggml.merges"]]
        self.tokenizer = Tokenizer(models.BPE(vocabulary, merges))  # which reads START and END as plain text
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        self.tokenizer.pre_tokenizer, self.tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        self.start, self.end, self.newline = vocabulary[START], vocabulary[END], self.encode("\n")

        self.model = Llama(weights, context)
        self.run = sdrt.jit(self.model)
        self.position, self.temperature, self.rng = 0, temperature, np.random.default_rng(seed)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def read(self, ids: Sequence[int]) -> np.ndarray:
        if self.position + len(ids) > self.model.context:
            sys.exit(f"\nThe context of {self.model.context} tokens is full. Give a larger --context.")
        logits = self.run(np.array(ids), np.int32(self.position))
        self.position += len(ids)
        return np.asarray(logits)

    def sample(self, logits: np.ndarray) -> int:
        """Draw from the 40 likeliest tokens. The largest of logits plus Gumbel noise is a draw from their softmax."""
        likeliest = np.argpartition(logits, -40)[-40:]
        return int(likeliest[np.argmax(logits[likeliest] + self.temperature * self.rng.gumbel(size=40))])

    def reply(self, message: str) -> Iterator[int]:
        ids = [self.end, *self.newline] if self.position else []
        ids += [self.start, *self.encode(f"user\n{message}"), self.end, *self.newline]
        ids += [self.start, *self.encode("assistant\n")]
        while (token := self.sample(self.read(ids))) != self.end:
            yield token
            ids = [token]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("--context", type=int, default=2048, help="the most tokens in a conversation")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--seed", type=int)
    chat = Chat(**vars(parser.parse_args()))
    print("Type a message, or Ctrl-D to end.", file=sys.stderr)
    for line in sys.stdin:
        stream = decoders.DecodeStream(skip_special_tokens=False)  # a character may take several tokens
        for token in chat.reply(line.strip()):
            print(stream.step(chat.tokenizer, token) or "", end="", flush=True)
        print("\n")
