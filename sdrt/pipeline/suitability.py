"""Refusing the settings that only some networks can obey."""

from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family
from sdrt.nets.staged import StagedTransformer
from sdrt.nets.unet import UNet


def check_suitable(model: Family, settings: Settings) -> None:
    model.check(settings)
    networks = model.networks.values()
    if any(settings.circular_axes) and not any(isinstance(network, UNet) for network in networks):
        raise SettingError(
            f"{model.name} has no convolutions to wrap around, and cannot tile. Use SD or SDXL for that."
        )
    if settings.slg_scale:
        blocks = max((each.block_count for each in networks if isinstance(each, StagedTransformer)), default=0)
        if not blocks:
            raise SettingError(f"sdrt has no skip-layer guidance for {model.name}; leave slg_scale out")
        if max(settings.skip_layers) >= blocks:
            raise SettingError(f"skip_layers must be below {blocks}, the number of this model's blocks")
