"""A table is a dataclass whose fields are made by `declare`. Front ends read it with `table_of`."""

import dataclasses
import typing
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """All that the command line, Python, batches, routes, records and the docs know of one argument."""

    name: str
    type: Any
    default: Any  # if the model has none of its own
    help: str
    usual: str = ""  # the default in words, where `default` does not tell it
    short_flag: str = ""
    long_flag: str = ""  # if it is not the name with dashes
    other_flags: str = ""
    limits: tuple[float, float] | None = None
    choices: Collection[str] = ()
    takes_other_values: bool = False  # than its choices
    lengths: Collection[int] = ()  # that it may have, if it is a list and not all will do
    optional: bool = False  # False, an empty string, 0 or less asks for nothing, and is not recorded
    repeated: bool = False  # it is a list, whose flag is given once for each item
    needs: str = ""  # the argument without which this one has no effect
    a1111_label: str = ""  # in the text that a picture carries
    a1111_field: str = ""  # in a request to A1111's routes, if it is not the name
    other_names: str = ""  # those of other tools, for which an error suggests ours

    @property
    def flag(self) -> str:
        return self.long_flag or "--" + self.name.replace("_", "-")

    @property
    def flags(self) -> list[str]:
        return [*self.short_flag.split(), self.flag, *self.other_flags.split()]

    @property
    def is_list(self) -> bool:
        """Whether it is a setting with several values, which text gives with commas between them."""
        return typing.get_origin(self.type) is Sequence

    @property
    def item_type(self) -> Any:
        """The type of its value, or of each of them."""
        return next(iter(typing.get_args(self.type)), self.type)

    @property
    def default_text(self) -> str:
        """The default as the docs give it; empty if the argument is simply off."""
        return self.usual or (as_text(self.default) if self.default else "")

    def describe(self) -> str:
        """Say what the argument means, which values it takes, and its default."""
        choices = f": {', '.join(self.choices)}" if self.choices else ""
        default = f" (default: {self.default_text})" if self.default_text else ""
        return self.help + choices + default


def as_text(value: Any) -> str:
    """Spell a value as a flag takes it."""
    if isinstance(value, list | tuple):
        return ",".join(str(item).removesuffix(".0") if isinstance(item, float) else str(item) for item in value)
    return str(value)


def declare(default: Any, help: str, **facts: Any) -> Any:
    """Make a field of a table. `facts` are further fields of `Declaration`."""
    return dataclasses.field(default=default, metadata={"help": help, **facts})


def table_of(table: Any) -> dict[str, Declaration]:
    """Return the declarations of a dataclass, by name."""
    return {
        field.name: Declaration(name=field.name, type=field.type, default=field.default, **field.metadata)
        for field in dataclasses.fields(table)
    }
