"""The scheduler of a Stable Diffusion file that came without one: what the file states first, and a guess last."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from sdrt.errors import ModelError
from sdrt.weights import catalogue
from sdrt.weights.checkpoint import Checkpoint, Part

PREDICTION_SOURCE = "sdrt_prediction_source"
_SPELLINGS = {
    **dict.fromkeys(["eps", "epsilon", "epsscaling"], "epsilon"),
    **dict.fromkeys(["v", "v_prediction", "v-prediction", "v_pred", "vscaling"], "v_prediction"),
    "x0": "sample",
}
# This bias is more spread out in the SD 2 models that predict v. Between these deviations it does not tell.
_TELLTALE = "up_blocks.3.attentions.2.transformer_blocks.0.norm1.bias"
_SURELY_EPSILON, _SURELY_V = 0.08, 0.099


class Prediction(NamedTuple):
    kind: str
    source: str


def scheduler_config(checkpoint: Checkpoint, unet: Part, markers: Collection[str], variant: str) -> dict[str, Any]:
    """`checkpoint` is as it was opened, `unet` is in our names, and `markers` are the tensors that are in no part."""
    if any(name.startswith("edm_") for name in markers):
        raise ModelError("it uses EDM noise levels, as Playground 2.5 and CosXL do, which sdrt does not run")
    training = yaml_parameters(checkpoint)
    if training.get("beta_schedule", "linear") != "linear":  # which in these files is linear in the square root
        raise ModelError(f"its .yaml sets beta_schedule to {training['beta_schedule']!r:.40}; sdrt runs only 'linear'")
    config = {
        "beta_start": float(training.get("linear_start", 0.00085)),
        "beta_end": float(training.get("linear_end", 0.012)),
        "num_train_timesteps": training.get("timesteps", 1000),
        "beta_schedule": "scaled_linear",
        "set_alpha_to_one": False,
        "steps_offset": 1,
        "prediction_type": "epsilon",
        "rescale_betas_zero_snr": "ztsnr" in markers,
    }
    if checkpoint.prediction:
        return config | {"prediction_type": checkpoint.prediction}
    prediction = _stated_prediction(checkpoint, markers)
    if not prediction and variant == "sd2" and unet.config["in_channels"] == 4:
        prediction = _guessed_prediction(checkpoint.name, unet)
    return config | ({"prediction_type": prediction.kind, PREDICTION_SOURCE: prediction.source} if prediction else {})


def yaml_parameters(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """The model's section of the training configuration that lies beside a single file, if there is one."""
    return _nested(checkpoint.yaml, "model", "params") or {}


def _nested(values: Any, *keys: str) -> Any:
    for key in keys:
        values = values.get(key) if isinstance(values, Mapping) else None
    return values


def _stated_prediction(checkpoint: Checkpoint, markers: Collection[str]) -> Prediction | None:
    """The header comes last, because merged models inherit theirs."""
    if "v_pred" in markers:
        return Prediction("v_prediction", "from its v_pred tensor")
    training = yaml_parameters(checkpoint)
    scaling = _nested(training, "denoiser_config", "params", "scaling_config", "target")  # SDXL's way to say it
    if scaling:
        return _prediction(str(scaling).rpartition(".")[2], ".yaml")
    if "parameterization" in training or "unet_config" in training:
        return _prediction(training.get("parameterization", "eps"), ".yaml")
    header = checkpoint.parts["unet"].metadata
    if stated := header.get("modelspec.prediction_type"):
        return _prediction(stated, "header")
    if (
        header.get("modelspec.architecture") == "stable-diffusion-v2-768-v"
        or header.get("ss_v_parameterization") == "True"
    ):
        return _prediction("v", "header")
    return None


def _prediction(stated: Any, place: str) -> Prediction:
    if not (kind := _SPELLINGS.get(str(stated).strip().lower())):
        raise ModelError(
            f"its {place} says that it predicts {stated!r:.40}, which sdrt does not run with this family. "
            "If that is wrong, give --prediction eps or --prediction v."
        )
    return Prediction(kind, f"from its {place}")


def _guessed_prediction(name: str, unet: Part) -> Prediction | None:
    if _TELLTALE not in unet.tensors:
        return None
    deviation = np.std(unet.tensors[_TELLTALE].numpy().astype(float))
    if not _SURELY_EPSILON <= deviation <= _SURELY_V:
        return Prediction("v_prediction" if deviation > _SURELY_V else "epsilon", "guessed from its weights")
    if match := catalogue.match_name(name, "sd2"):
        return Prediction(match.card.parts["scheduler"]["prediction_type"], match.source)
    raise ModelError(
        "it does not say whether it predicts noise or v, and its weights do not show it. Put its .yaml beside it "
        "under the same name, or give --prediction v (usual at 768 px) or --prediction eps (usual at 512 px)."
    )
