"""The table of a model's parts that can be given apart, and of the other arguments that choose what is loaded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from sdrt.declarations.table import declare, table_of

PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class ModelParts:
    """Each is a file or a folder. A family's components name the ones that it takes."""

    high_noise_diffusion_model: PathLike | None = declare(None, "the first of Wan 2.2's two experts")
    vae: PathLike | None = declare(None, "the VAE, in place of the model's own")
    clip_l: PathLike | None = declare(None, "the first CLIP text encoder", long_flag="--clip_l")
    clip_g: PathLike | None = declare(None, "the second CLIP text encoder, of SDXL and SD 3", long_flag="--clip_g")
    t5xxl: PathLike | None = declare(None, "the T5 or UMT5 text encoder")
    llm: PathLike | None = declare(None, "the language model that encodes the text")
    llm_vision: PathLike | None = declare(None, "its vision tower (mmproj), for editing", long_flag="--llm_vision")
    tokenizer: PathLike | None = declare(None, "the vocabulary, as a tokenizer.json or its folder")


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """These too have a bearing on the picture, and so are recorded in it."""

    refiner: PathLike | None = declare(
        None,
        "a second model that takes the last steps, such as SDXL's refiner",
        a1111_label="Refiner",
        other_names="refiner_checkpoint",
    )
    prediction: str | None = declare(
        None,
        "what the model predicts, for a file that does not say",
        choices=("eps", "v", "sd3_flow", "flux_flow", "flux2_flow"),
    )
    type: str | None = declare(
        None,
        "store the weights as f32, f16, bf16, int8, fp8, q8_0, q6_K, q5_K, q4_K, q4_0, ...",
        usual="as they are",
        other_names="dtype torch_dtype weight_type",
    )
    attention: str = declare("exact", "sage (or sage1, sage2, sage2++) is lossy, on a GPU; auto takes it where it pays")
    fast: bool = declare(False, "use the 8-bit products and attention that pay on this device; it skips no steps")


@dataclass(frozen=True, kw_only=True)
class AddOnFiles:
    """Networks that are no part of the model. A picture records those that it used."""

    control_net: PathLike | Sequence[PathLike] | None = declare(
        None,
        "a ControlNet for SD 1.5, SDXL or Z-Image; there may be several",
        repeated=True,
        other_names="controlnet",
    )
    ip_adapter: PathLike | None = declare(None, "an IP-Adapter for SD 1.5 or SDXL")
    clip_vision: PathLike | None = declare(None, "its CLIP image encoder", long_flag="--clip_vision")
    ad_model: PathLike | None = declare(None, "a YOLOv8 detector, whose finds in each picture ADetailer redraws")
    photo_maker: PathLike | None = declare(None, "PhotoMaker, version 1 or 2, for SDXL")
    pm_id_embed_path: PathLike | None = declare(None, "for version 2, the id_embeds.bin of its pictures' faces")
    pulid_weights: PathLike | None = declare(None, "PuLID, for FLUX.1")
    pulid_id_embedding: PathLike | None = declare(None, "the embedding of the face that it draws")
    upscale_model: PathLike | None = declare(
        None,
        "an ESRGAN upscaler, which enlarges each finished picture",
        other_names="upscaler esrgan",
    )
    taesd: PathLike | None = declare(
        None,
        "a tiny VAE, which decodes much faster and with less detail",
        other_flags="--tae",
    )
    taesd_preview_only: bool = declare(False, "use that for previews alone")


@dataclass(frozen=True, kw_only=True)
class Folders:
    """Where files are found by name."""

    models_dir: PathLike | Sequence[PathLike] | None = declare(
        None,
        "ComfyUI's or A1111's folder, or any with models in it; there may be several",
        usual="those of the configuration file",
        repeated=True,
        other_names="model_dir models_folder",
    )
    lora_model_dir: PathLike | None = declare(
        None,
        "where the LoRAs that prompts name are",
        usual="those among the model folders; with none, the working folder, but not for a server",
        other_names="lora_dir lora_folder",
    )
    embd_dir: PathLike | None = declare(
        None,
        "a folder of textual inversions, each used by its file's name",
        other_names="embeddings_dir embedding_dir",
    )
    hires_upscalers_dir: PathLike | None = declare(
        None,
        "where the upscalers that hires_upscaler names are, beside the model folders",
    )


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """For a model that comes from the hub. Names are huggingface_hub's."""

    revision: str | None = declare(None, "the model's branch, tag or commit on the hub", usual="main")
    update: bool = declare(False, "download the newest version of that, even if one is in the cache")
    cache_dir: PathLike | None = declare(None, "where downloads are kept", usual="huggingface_hub's cache")
    local_files_only: bool = declare(False, "download nothing, and fail if something is not in the cache")


HUB_OPTIONS = table_of(HubOptions)
PARTS = table_of(ModelParts)
MODEL_OPTIONS = table_of(ModelOptions)
ADD_ONS = table_of(AddOnFiles)
FOLDERS = table_of(Folders)
ADD_ON_FILES = tuple(name for name, declared in ADD_ONS.items() if declared.type is not bool)
MODEL_FILES = ("model", *PARTS, "refiner", *ADD_ON_FILES)  # the arguments that name weights
