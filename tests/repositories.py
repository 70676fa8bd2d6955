"""The file lists of the catalogue's repositories, filled with miniatures.

The comment on each list says how far it is confirmed. Names of small JSON files follow what diffusers saves.
"""

import functools
import json
import re

import safetensors.numpy

MODEL = "model"
DIFFUSION = "diffusion_pytorch_model"
CLIP_TOKENIZER = ["merges.txt", "special_tokens_map.json", "tokenizer_config.json", "vocab.json"]
T5_TOKENIZER = ["special_tokens_map.json", "spiece.model", "tokenizer.json", "tokenizer_config.json"]
QWEN_TOKENIZER = ["merges.txt", "tokenizer.json", "tokenizer_config.json", "vocab.json"]
FULL = [".safetensors"]
HALF = [".fp16.safetensors"]
PICKLED = [".bin", ".fp16.bin"]


def network(stem, *endings, others=()):
    names = [stem + ending for ending in endings]
    return ["config.json", *(re.sub(r"^model(?=.*\.bin)", "pytorch_model", name) for name in names), *others]


def sharded(stem, count, others=()):
    shards = [f"-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
    return network(stem, ".safetensors.index.json", *shards, others=others)


def listing(*top, **folders):
    folders["scheduler"] = ["scheduler_config.json"]
    inner = [f"{folder}/{name}" for folder, names in folders.items() for name in names]
    return [".gitattributes", "README.md", "model_index.json", *top, *inner]


def sd(*top, endings, checker=False, unet_extras=(), others=()):
    folders = {"safety_checker": network(MODEL, *endings), "feature_extractor": ["preprocessor_config.json"]}
    return listing(
        *top,
        **(folders if checker else {}),
        text_encoder=network(MODEL, *endings, others=others),
        tokenizer=CLIP_TOKENIZER,
        unet=network(DIFFUSION, *endings, *unet_extras, others=others),
        vae=network(DIFFUSION, *endings),
    )


def sdxl(*top, others=(), **folders):
    return listing(
        *top,
        **folders,
        text_encoder=network(MODEL, *FULL, *HALF, others=others),
        text_encoder_2=network(MODEL, *FULL, *HALF, others=others),
        tokenizer=CLIP_TOKENIZER,
        tokenizer_2=CLIP_TOKENIZER,
        unet=network(DIFFUSION, *FULL, *HALF, others=others),
        vae=network(DIFFUSION, *FULL, *HALF),
    )


def flux1(single_file):
    return listing(
        "ae.safetensors",
        single_file,
        text_encoder=network(MODEL, *FULL),
        text_encoder_2=sharded(MODEL, 2),
        tokenizer=CLIP_TOKENIZER,
        tokenizer_2=T5_TOKENIZER,
        transformer=sharded(DIFFUSION, 3),
        vae=network(DIFFUSION, *FULL),
    )


def sd3(single_file):
    return listing(
        single_file,
        "text_encoders/clip_l.safetensors",
        text_encoder=network(MODEL, *FULL),
        text_encoder_2=network(MODEL, *FULL),
        text_encoder_3=sharded(MODEL, 2),
        tokenizer=CLIP_TOKENIZER,
        tokenizer_2=CLIP_TOKENIZER,
        tokenizer_3=T5_TOKENIZER,
        transformer=sharded(DIFFUSION, 2),
        vae=network(DIFFUSION, *FULL),
    )


def with_qwen(*top, encoder_shards, transformer_shards):
    return listing(
        *top,
        text_encoder=sharded(MODEL, encoder_shards, others=["generation_config.json"]),
        tokenizer=QWEN_TOKENIZER,
        transformer=sharded(DIFFUSION, transformer_shards) if transformer_shards > 1 else network(DIFFUSION, *FULL),
        vae=network(DIFFUSION, *FULL),
    )


def wan(*experts):
    return listing(
        "assets/logo.png",
        text_encoder=sharded(MODEL, 3),
        tokenizer=T5_TOKENIZER,
        vae=network(DIFFUSION, *FULL),
        **dict.fromkeys(experts, sharded(DIFFUSION, 2)),
    )


EXPORTS = ["model.onnx", "model.onnx_data", "openvino_model.bin", "openvino_model.xml", "flax_model.msgpack"]
ONNX_VAE = {"vae_decoder": ["config.json", "model.onnx"], "vae_encoder": ["config.json", "model.onnx"]}
MOSS = with_qwen("pipeline_moss_image.py", encoder_shards=4, transformer_shards=3)
OLDER_QWEN_IMAGE = with_qwen(encoder_shards=4, transformer_shards=9)
QWEN_IMAGE = [x.replace("tokenizer/", "processor/") for x in with_qwen(encoder_shards=4, transformer_shards=2)]
FLUX3 = [
    name.replace("model_index", "modular_model_index")
    for name in with_qwen(
        "model.safetensors", "prompt_upsampler/model.safetensors", encoder_shards=2, transformer_shards=2
    )
    if not name.startswith("scheduler")
]
ANIMA = listing(
    text_encoder=network(MODEL, *FULL),
    tokenizer=QWEN_TOKENIZER,
    t5_tokenizer=T5_TOKENIZER,
    **dict.fromkeys(["text_conditioner", "transformer", "vae"], network(DIFFUSION, *FULL)),
)
LISTS = {
    # From the hub itself.
    "ddpm-cifar10": [
        "README.md",
        "config.json",
        f"{DIFFUSION}.safetensors",
        "model_index.json",
        "scheduler_config.json",
    ],
    # The weights' names are from a published dump of the hub's listing.
    "sd-1.5": sd(
        "v1-5-pruned-emaonly.safetensors",
        "v1-5-pruned.ckpt",
        endings=FULL + HALF + PICKLED,
        checker=True,
        unet_extras=[".non_ema.bin", ".non_ema.safetensors"],
    ),
    "sdxl": sdxl(
        "sd_xl_base_1.0.safetensors",
        "sd_xl_offset_example-lora_1.0.safetensors",
        others=EXPORTS,
        vae_1_0=network(DIFFUSION, *FULL, *HALF),
        **ONNX_VAE,
    ),
    "flux1-dev": flux1("flux1-dev.safetensors"),
    # The names of the weights that are downloaded are from other projects' scripts and tests.
    "z-image-turbo": with_qwen("assets/showcase.jpg", encoder_shards=3, transformer_shards=3),
    "flux2-klein-4b": with_qwen("flux-2-klein-4b.safetensors", encoder_shards=2, transformer_shards=1),
    "moss-image": MOSS,
    "lcm-dreamshaper": sd("LCM_Dreamshaper_v7_4k.safetensors", endings=FULL, checker=True, others=["model.onnx"]),
    # Not confirmed: these follow their relatives.
    "sd-1.5-inpainting": sd("sd-v1-5-inpainting.ckpt", "config.json", endings=HALF + PICKLED, checker=True),
    "sd-2.1": sd("v2-1_768-ema-pruned.safetensors", endings=FULL + HALF + PICKLED),
    "sd-2.1-base": sd("v2-1_512-ema-pruned.safetensors", endings=FULL + HALF + PICKLED),
    "sd-turbo": sd("sd_turbo.safetensors", endings=FULL + HALF),
    "sdxl-turbo": sdxl("sd_xl_turbo_1.0_fp16.safetensors", others=["model.onnx"], **ONNX_VAE),
    "sdxl-inpainting": sdxl(),
    "flux1-schnell": flux1("flux1-schnell.safetensors"),
    "flux1-kontext-dev": flux1("flux1-kontext-dev.safetensors"),
    "flux1-fill-dev": flux1("flux1-fill-dev.safetensors"),
    "flux2-klein-9b": with_qwen("flux-2-klein-9b.safetensors", encoder_shards=4, transformer_shards=2),
    "flux2-klein-base-4b": with_qwen("flux-2-klein-base-4b.safetensors", encoder_shards=2, transformer_shards=1),
    "flux2-klein-base-9b": with_qwen("flux-2-klein-base-9b.safetensors", encoder_shards=4, transformer_shards=2),
    "z-image": with_qwen("teaser.jpg", encoder_shards=3, transformer_shards=2),
    "moss-image-base": MOSS,
    **dict.fromkeys(["krea2-raw", "krea2-turbo"], with_qwen("raw.safetensors", encoder_shards=2, transformer_shards=3)),
    **dict.fromkeys(["qwen-image-2.1", "qwen-image-2.1-turbo"], QWEN_IMAGE),
    "qwen-image": OLDER_QWEN_IMAGE,
    **{f"qwen-image-edit-{number}": [*OLDER_QWEN_IMAGE, "processor/tokenizer.json"] for number in (2509, 2511)},
    **dict.fromkeys(["flux3-klein", "flux3-klein-base"], FLUX3),
    "flux2-dev": with_qwen("flux2-dev.safetensors", "ae.safetensors", encoder_shards=10, transformer_shards=7),
    "chroma1-hd": listing(
        "Chroma1-HD.safetensors",
        text_encoder=sharded(MODEL, 2),
        tokenizer=T5_TOKENIZER,
        transformer=sharded(DIFFUSION, 2),
        vae=network(DIFFUSION, *FULL),
    ),
    "anima": [name.replace("model_index", "modular_model_index") for name in ANIMA],
    **{f"sd-3.5-{size}": sd3(f"sd3.5_{size}.safetensors") for size in ("medium", "large", "large-turbo")},
    **dict.fromkeys(["wan2.1-t2v-1.3b", "wan2.1-t2v-14b", "wan2.2-ti2v-5b"], wan("transformer")),
    **dict.fromkeys(["wan2.2-t2v-a14b", "wan2.2-i2v-a14b"], wan("transformer", "transformer_2")),
}


def filled(names, miniature):
    """The content of each file. Those that sdrt has no business reading hold only their names."""
    return {name: _content(miniature, name, tuple(names)) or name.encode() for name in names}


def _content(miniature, name, names):
    folder, _, base = name.rpartition("/")
    if not folder and not any("/" in other for other in names):  # the oldest layout
        folder = {"scheduler_config.json": "scheduler", "model_index.json": ""}.get(base, "unet")
    place = miniature / folder
    if folder and not place.is_dir():
        return b""
    if folder.startswith(("tokenizer", "processor")) and base in ("vocab.json", "merges.txt"):
        return _vocabulary_files(place)[base]
    if base.endswith(".safetensors.index.json"):
        shards = [x.rpartition("/")[2] for x in names if x.startswith(f"{folder}/") and "-of-" in x]
        return json.dumps({"weight_map": {x: shards[i % len(shards)] for i, x in enumerate(_state(place))}}).encode()
    if folder and base.endswith(".safetensors") and "non_ema" not in base:
        shard = re.search(r"-(\d+)-of-(\d+)", base)
        return _weights(place, *(map(int, shard.groups()) if shard else (1, 1)), half=".fp16" in base)
    if (place / base).exists():
        return (place / base).read_bytes()
    return b"{}" if base.endswith(".json") else b""


@functools.cache
def _state(folder):
    return safetensors.numpy.load_file(next(folder.glob("*.safetensors")))


@functools.cache
def _weights(folder, number, count, half):
    tensors = list(_state(folder).items())[number - 1 :: count]
    return safetensors.numpy.save({name: x.astype("f2") if half else x for name, x in tensors})


@functools.cache
def _vocabulary_files(folder):
    model = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    merges = "".join(f"{first} {second}\n" for first, second in model["merges"])
    return {"vocab.json": json.dumps(model["vocab"]).encode(), "merges.txt": f"#version: 0.2\n{merges}".encode()}
