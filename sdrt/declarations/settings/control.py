"""Settings for steering with pictures. A list has an item for each control picture, or one for them all."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdrt.declarations.table import declare
from sdrt.nets.control_net import CONTROL_TYPES


@dataclass(frozen=True, kw_only=True)
class ControlSettings:
    control_model: Sequence[str] = declare(
        (),
        "the name of each picture's ControlNet",
        usual="those of control_net, in order",
        needs="control_image",
    )
    control_strength: Sequence[float] = declare(
        (0.9,),
        "how strongly each control picture steers",
        limits=(0, 10),
        needs="control_image",
        a1111_label="Control strength",
        other_names="controlnet_conditioning_scale control_weight",
    )
    control_start: Sequence[float] = declare(
        (0.0,),
        "the share of the steps after which it starts",
        limits=(0, 1),
        needs="control_image",
        a1111_label="Control start",
        other_names="control_guidance_start guidance_start",
    )
    control_end: Sequence[float] = declare(
        (1.0,),
        "that after which it ends",
        limits=(0, 1),
        needs="control_image",
        a1111_label="Control end",
        other_names="control_guidance_end guidance_end",
    )
    control_type: Sequence[str] = declare(
        (),
        "what it shows, for SDXL Union",
        choices=CONTROL_TYPES,
        needs="control_image",
        a1111_label="Control type",
        other_names="control_mode",
    )
    canny: Sequence[bool] = declare(
        (),
        "steer by the edges that are found in it",
        needs="control_image",
        a1111_label="Canny",
    )
    canny_thresholds: Sequence[float] = declare(
        (100.0, 200.0),
        "the weakest edge to follow, and the weakest to start from",
        limits=(0, 2040),
        lengths=(2,),
        needs="canny",
        a1111_label="Canny thresholds",
    )
    ip_adapter_strength: float = declare(
        1.0,
        "how strongly the IP-Adapter's picture steers",
        limits=(0, 10),
        needs="ip_adapter_image",
        a1111_label="IP-Adapter strength",
        other_names="ip_adapter_scale",
    )
