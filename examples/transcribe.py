"""Write down up to 30 seconds of speech, with OpenAI's Whisper: python transcribe.py SPEECH.wav"""

import argparse
import json
import sys
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import sdrt
from sdrt import Tensor, nn, ops

REPOSITORY = "openai/whisper-tiny"
WIDTH, HEADS, LAYERS, WORDS = 384, 6, 4, 51865
RATE, SAMPLES, FRAMES, MOST_TOKENS = 16000, 30 * 16000, 1500, 448


def settings(name: str) -> Any:
    return json.loads(Path(hf_hub_download(REPOSITORY, f"{name}.json")).read_bytes())


def log_mel(samples: Tensor) -> Tensor:
    """Make the spectrogram. Its Fourier transform is a convolution with windowed cosines and sines."""
    angles = 2 * np.pi * np.outer(np.arange(201), np.arange(400)) / 400
    waves = np.concatenate([np.cos(angles), np.sin(angles)]) * np.hanning(401)[:-1]
    parts = ops.conv1d(ops.pad(samples, [(200, 200)], "reflect")[None, None], waves[:, None], stride=160)
    power = ops.square(parts[0, :, :-1]).reshape(2, 201, -1).sum(0)
    levels = ops.log(ops.clip(np.array(settings("preprocessor_config")["mel_filters"]) @ power, 1e-10)) / np.log(10)
    return (ops.maximum(levels, levels.max() - 8) + 4) / 4


class Attention(nn.Module):
    def __init__(self) -> None:
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(WIDTH, WIDTH, name != "k") for name in "qkvo")

    def keys_and_values(self, x: Tensor) -> Tensor:
        return ops.stack([self.k_proj(x), self.v_proj(x)]).reshape(2, len(x), HEADS, -1)

    def __call__(self, x: Tensor, keys_and_values: Tensor) -> Tensor:
        q = self.q_proj(x).reshape(len(x), HEADS, -1).swapaxes(0, 1)
        k, v = keys_and_values.swapaxes(1, 2)
        return self.out_proj(ops.attention(q, k, v).swapaxes(0, 1).reshape(x.shape))


class Layer(nn.Module):
    def __init__(self) -> None:
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(WIDTH), Attention()
        self.final_layer_norm = nn.LayerNorm(WIDTH)
        self.fc1, self.fc2 = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def feed_forward(self, x: Tensor) -> Tensor:
        return x + self.fc2(ops.gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    def __init__(self) -> None:
        self.conv1, self.conv2 = nn.Conv1d(80, WIDTH, 3, padding=1), nn.Conv1d(WIDTH, WIDTH, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(FRAMES, WIDTH)
        self.layers, self.layer_norm = [Layer() for _ in range(LAYERS)], nn.LayerNorm(WIDTH)

    def __call__(self, spectrogram: Tensor) -> Tensor:
        x = ops.gelu(self.conv2(ops.gelu(self.conv1(spectrogram[None]))))[0].T + self.embed_positions.weight
        for layer in self.layers:
            normed = layer.self_attn_layer_norm(x)
            x = layer.feed_forward(x + layer.self_attn(normed, layer.self_attn.keys_and_values(normed)))
        return self.layer_norm(x)


class DecoderLayer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.encoder_attn_layer_norm, self.encoder_attn = nn.LayerNorm(WIDTH), Attention()
        self.cache = sdrt.KVCache(MOST_TOKENS, HEADS, WIDTH // HEADS)
        self.heard = sdrt.State((2, FRAMES, HEADS, WIDTH // HEADS))  # the speech's keys and values

    def __call__(self, x: Tensor, position: Tensor) -> Tensor:
        normed, own = self.self_attn_layer_norm(x), self.self_attn
        q, k, v = (layer(normed).reshape(len(x), HEADS, -1) for layer in (own.q_proj, own.k_proj, own.v_proj))
        x = x + own.out_proj(self.cache.attend(q, k, v, position).reshape(x.shape))
        return self.feed_forward(x + self.encoder_attn(self.encoder_attn_layer_norm(x), self.heard.read()))


class Whisper(nn.Module):
    def __init__(self) -> None:
        weights = sdrt.load_weights(hf_hub_download(REPOSITORY, "model.safetensors"))
        self.embed_tokens, self.embed_positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(MOST_TOKENS, WIDTH)
        self.layers, self.layer_norm = [DecoderLayer() for _ in range(LAYERS)], nn.LayerNorm(WIDTH)
        self.load(weights, "model.decoder.", strict=True)
        self.encoder = Encoder().load(weights, "model.encoder.", strict=True)

    @sdrt.jit
    def listen(self, samples: Tensor) -> None:
        speech = self.encoder(log_mel(samples))
        for layer in self.layers:
            layer.heard.write(layer.encoder_attn.keys_and_values(speech))

    @sdrt.jit
    def choose(self, ids: Tensor, position: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
        """Read the tokens that follow the first `position`. Return the likeliest allowed next one, and the logits."""
        x = self.embed_tokens(ids) + self.embed_positions(position + ops.arange(len(ids)))
        for layer in self.layers:
            x = layer(x, position)
        logits = (self.layer_norm(x[-1:]) @ self.embed_tokens.weight.T)[0]
        return ops.where(allowed, logits, -np.inf).argmax(), logits

    def transcribe(self, samples: np.ndarray) -> Iterator[int]:
        config, words = settings("generation_config"), np.arange(WORDS)
        self.listen(np.pad(samples, (0, SAMPLES - len(samples))))
        start, languages = np.array([config["decoder_start_token_id"]]), list(config["lang_to_id"].values())
        language, _ = self.choose(start, np.int32(0), np.isin(words, languages))

        ids = [int(language), config["task_to_id"]["transcribe"], config["no_timestamps_token_id"]]
        later = ~np.isin(words, config["suppress_tokens"])
        position, allowed = 1, later & ~np.isin(words, config["begin_suppress_tokens"])
        while position + len(ids) <= MOST_TOKENS:
            token = int(self.choose(np.array(ids), np.int32(position), allowed)[0])
            if token == config["eos_token_id"]:
                return
            yield token
            position, ids, allowed = position + len(ids), [token], later


def samples_of(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if file.getparams()[:3] != (1, 2, RATE) or file.getnframes() > SAMPLES:
            sys.exit("It must be 16-bit mono at 16 kHz, up to 30 s: ffmpeg -i FILE -ac 1 -ar 16000 -t 30 speech.wav")
        return np.frombuffer(file.readframes(SAMPLES), "<i2") / 32768


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=samples_of)
    samples, model = parser.parse_args().speech, Whisper()
    tokens = list(model.transcribe(samples))
    print(Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).decode(tokens).strip())
