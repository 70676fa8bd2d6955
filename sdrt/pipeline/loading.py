"""Loading a model by whatever names it."""

from typing import Any

from sdrt.declarations.spellings import refuse_unknown_options
from sdrt.pipeline import recording
from sdrt.pipeline.pipeline import PathLike, Pipeline
from sdrt.pipeline.placement import Devices, devices_by_role
from sdrt.weights.locate import open_checkpoint


def load(
    model: PathLike,
    device: Devices = None,
    *,
    vae: PathLike | None = None,
    clip_l: PathLike | None = None,
    clip_g: PathLike | None = None,
    t5xxl: PathLike | None = None,
    llm: PathLike | None = None,
    tokenizer: PathLike | None = None,
    prediction: str | None = None,
    update: bool = False,
    **options: Any,
) -> Pipeline:
    """Open a catalogue name, a hub repository, a diffusers folder, or a model file.

    device: one device, or a dict with a device for any of "diffusion", "te" and "vae". A list of devices shares the
        denoiser's blocks.
    max_vram, max_ram: the GiB that the process may use on each GPU, and on the host; by default, what is free.
    vae, clip_l, clip_g, t5xxl, llm, tokenizer: files or folders to use in place of the model's own parts.
    prediction: "eps" or "v", for a file that does not say.
    update: ask the hub for a newer version. Otherwise a model that is in the cache is used with no request.
    type: store the weights as this, such as "f16" or "q8_0"; "f32" also makes a GPU multiply in F32.
    lora_model_dir, embd_dir: where the LoRAs and embeddings that prompts name are.
    attention, stock, disable, capture: as for `sdrt.jit`.
    """
    refuse_unknown_options(options, load, Pipeline)  # like the devices, before any download
    devices = devices_by_role(device)
    parts = {"vae": vae, "clip_l": clip_l, "clip_g": clip_g, "t5xxl": t5xxl, "llm": llm, "tokenizer": tokenizer}
    checkpoint = open_checkpoint(model, parts, prediction, update=update)
    pipeline = Pipeline(checkpoint, devices, **options)
    given = {"prediction": prediction, **parts, **options}
    pipeline.loaded_with = recording.load_arguments(model, checkpoint.repository, given)
    return pipeline
