"""The step cache that a request asks for."""

from sdrt.declarations.settings import Settings
from sdrt.errors import SettingError
from sdrt.families.base import Family
from sdrt.nets.staged import StagedTransformer
from sdrt.sampling.caches import CACHES, FirstBlockCache, StepCache, TaylorSeer, cache_options


def make_cache(settings: Settings, steps: range) -> StepCache:
    """Make an empty cache for a pass that takes these steps."""
    if not settings.cache_mode:
        return StepCache({}, steps)
    return CACHES[settings.cache_mode](cache_options(settings.cache_mode, settings.cache_option), steps)


def check_cache(model: Family, settings: Settings) -> None:
    """Refuse a cache that has bad options, or does not suit the model or the sampler."""
    cache = make_cache(settings, range(settings.steps))
    has_transformer = any(isinstance(network, StagedTransformer) for network in model.networks.values())
    if isinstance(cache, FirstBlockCache) and not has_transformer:
        raise SettingError(f"firstblock is for transformers, and {model.name} has none; use the cache_mode easycache")
    if isinstance(cache, TaylorSeer) and settings.adds_noise:
        raise SettingError(
            f"taylorseer cannot foresee the fresh noise that {settings.sampling_method} adds at each step; "
            "use the sampling_method euler, or the cache_mode easycache"
        )
