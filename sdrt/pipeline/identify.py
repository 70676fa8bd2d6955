"""Finding out which family a checkpoint is of, and which published model it seems to be."""

import contextlib
import importlib
import pkgutil
from collections.abc import Iterator

from sdrt import families, plugins
from sdrt.denoisers.unet_schedulers import PREDICTION_SOURCE
from sdrt.errors import ModelError, SettingError
from sdrt.families.base import FAMILIES, Family, part_flags
from sdrt.graph.weight import at_most
from sdrt.weights import catalogue, known_keys
from sdrt.weights.checkpoint import Checkpoint
from sdrt.weights.file_kinds import MODEL, kind_of
from sdrt.weights.parts import replacing, with_scheduler_keys
from sdrt.weights.vetting import check_config

MAX_WEIGHTS = 50_000
_FOLDERS_ABOVE = 2  # from a part's file, up to the model's folder

# Importing a family's file registers it.
for _module in pkgutil.iter_modules(families.__path__, "sdrt.families."):
    importlib.import_module(_module.name)


def known_families() -> dict[str, type[Family]]:
    """Return every family by name, those of other packages first."""
    plugins.load("sdrt.families")
    in_order = sorted(FAMILIES.values(), key=lambda family: family.__module__.startswith("sdrt.families."))
    return {family.name: family for family in in_order}


def identify(opened: Checkpoint) -> tuple[type[Family], Checkpoint]:
    """Return the checkpoint's family, and the checkpoint in the parts and names that the family uses."""
    for family in known_families().values():
        with blaming(opened.name):
            recognised = family.recognise(opened)
        if recognised:
            _refuse_unused_parts(family, opened)
            with blaming(opened.name):
                _check_configs(family, opened, recognised)
            return family, _with_facts(family, opened, recognised)
    raise ModelError(f"{opened.name} {_what_it_is(opened)}")


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Report whatever goes wrong while networks are sized from a file as a fault of that file."""
    try:
        with at_most(MAX_WEIGHTS):
            yield
    except ModelError as error:
        raise ModelError(f"cannot load {name}: {error}") from None
    except KeyError as error:
        raise ModelError(f"cannot load {name}: it lacks {error}. Download it again.") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError) as error:
        message = f"the configuration of {name} is not valid ({error}). Download it again."
        raise ModelError(message) from error


def _what_it_is(checkpoint: Checkpoint) -> str:
    """Describe a checkpoint that no family knows."""
    names = [name for part in checkpoint.parts.values() if not part.config for name in part.tensors]
    kind = kind_of(names)
    if kind and kind is not MODEL:
        return f"is {kind.description}, not a model. {kind.remedy}"
    if any(name.startswith("mid_block.attentions.0.group_norm.") for name in names):
        return "is a UNet without its settings. Give its whole diffusers folder."
    return f"is not of a family that sdrt runs ({', '.join(FAMILIES)}). See `sdrt inspect`."


def _refuse_unused_parts(family: type[Family], opened: Checkpoint) -> None:
    flags = set(part_flags(family).values())
    if any(name.startswith("tokenizer") for name in family.components):
        flags.add("tokenizer")
    if unused := opened.replacements.keys() - flags:
        raise SettingError(f"{opened.name} is of the family {family.name}, which has no use for --{min(unused)}")


def _check_configs(family: type[Family], opened: Checkpoint, recognised: Checkpoint) -> None:
    """Vet the configurations as the files have them, since `recognise` may have kept only some of their keys."""
    keys = {name: component.keys for name, component in family.components.items() if component.keys}
    if not keys:
        return
    index = {key: value for key, value in opened.index.items() if key not in (*family.index_keys, *family.components)}
    check_config("model_index.json", index, known_keys.INDEX, {})
    for name, part_keys in keys.items():
        part = opened.part(name)
        given = opened.replacements.get(family.components[name].flag)
        if given:
            part = replacing(part, given)
        is_converted = opened.converted and not given
        check_config(f"{name}'s configuration", part.config, part_keys, recognised.part(name).config, is_converted)

    listed = opened.index.get("scheduler")  # the library and the class that diffusers makes
    if "scheduler" in keys and isinstance(listed, list) and any(listed[:2]):
        check_config("scheduler", {"_class_name": listed[:2][-1]}, keys["scheduler"], {})


def _with_facts(family: type[Family], opened: Checkpoint, recognised: Checkpoint) -> Checkpoint:
    """Note what the user and the index say of the whole model, and which card it matches."""
    facts = {key: opened.index[key] for key in known_keys.INDEX_FACTS if key in opened.index}
    facts |= {f"sdrt_{key}": opened.index[key] for key in family.index_keys if opened.index.get(key) is not None}
    if opened.prediction == "flow" and "transformer" not in recognised.parts:
        raise SettingError(f"{opened.name} is no flow model; its --prediction may be eps or v")
    if opened.prediction not in (None, "flow") and "scheduler" in recognised.parts:
        facts |= {"prediction_type": opened.prediction, PREDICTION_SOURCE: None}
    is_noted = catalogue.noted_match(recognised.part("scheduler").config)  # as in a converted file
    if not is_noted and (match := _match_by_name(family, opened) or family.likely_card(recognised)):
        facts |= match.note()
    return with_scheduler_keys(recognised, facts) if facts else recognised


def _match_by_name(family: type[Family], opened: Checkpoint) -> catalogue.Match | None:
    matches = (catalogue.match_name(name, family.name) for name in _names(opened))
    return next(filter(None, matches), None)


def _names(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield what the model is called, the most telling name first."""
    yield checkpoint.name
    if path := checkpoint.path:
        yield path.absolute().name
        yield path.resolve().name
        yield checkpoint.repository.rpartition("/")[2]
        # A folder above may hold many models, so it counts only if it is named as a card's repository is.
        repositories = {card.repository.partition("/")[2].lower() for card in catalogue.cards()}
        for folder in path.absolute().parents[:_FOLDERS_ABOVE]:
            if folder.name.lower() in repositories:
                yield folder.name
    for part in checkpoint.parts.values():
        yield str(part.metadata.get("modelspec.title", ""))
    yield str(checkpoint.index.get("_name_or_path", "")).rpartition("/")[2]


def build_without_device(family: type[Family], checkpoint: Checkpoint) -> Family:
    """Load a model to check it. Its networks cannot be run."""
    with blaming(checkpoint.name):
        return family(checkpoint, lambda role, network, function, *_, **__: function)
