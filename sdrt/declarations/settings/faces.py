"""Settings for drawing a given person, and for redrawing the faces that a detector finds."""

from dataclasses import dataclass

from sdrt.declarations.table import declare


@dataclass(frozen=True, kw_only=True)
class FaceSettings:
    ad_prompt: str = declare(
        "",
        "the prompt for redrawing each; [PROMPT] is the picture's, [SEP] starts the next one's, [SKIP] leaves one",
        usual="the prompt",
        optional=True,
        needs="ad_model",
        a1111_label="ADetailer prompt",
    )
    ad_negative_prompt: str = declare(
        "",
        "likewise",
        usual="the negative prompt",
        optional=True,
        needs="ad_model",
        a1111_label="ADetailer negative prompt",
    )
    extra_ad_args: str = declare(
        "",
        "how to find and redraw them, as in confidence=0.3,denoising_strength=0.4",
        optional=True,
        needs="ad_model",
        a1111_label="ADetailer options",
    )
    ad_only: bool = declare(False, "change nothing else in the input picture", optional=True, needs="ad_model")
    pm_style_strength: float = declare(
        20.0,
        "the percentage of the steps that pass before PhotoMaker's person is drawn in",
        limits=(0, 100),
        needs="pm_id_images",
        a1111_label="PhotoMaker style strength",
    )
    pulid_id_weight: float = declare(
        1.0,
        "how strongly PuLID's person steers",
        limits=(0, 10),
        needs="pulid_weights",
        a1111_label="PuLID weight",
    )
