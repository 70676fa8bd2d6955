"""Reading a file of prompts, as text, CSV or JSON Lines."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sdrt.batch.text import read_text
from sdrt.declarations import checking
from sdrt.declarations.parts import ADD_ONS, FOLDERS, PARTS
from sdrt.declarations.pictures import PICTURES
from sdrt.declarations.settings import SETTINGS
from sdrt.errors import SettingError

COLUMNS: dict[str, Any] = {name: str if setting.is_list else setting.item_type for name, setting in SETTINGS.items()}
COLUMNS |= dict.fromkeys(["name", *PICTURES], str)
_OTHER_NAMES = {
    **{"prompts": "prompt", "negative": "negative_prompt", "cfg": "cfg_scale", "sampler": "sampling_method"},
    "ref_image": "ref_images",
    **dict.fromkeys(["output", "file", "filename"], "name"),
}
# Flags that hold for a whole batch. Ignoring such a column would give other pictures than it asks for.
_NOT_BY_ROW = (*PARTS, *ADD_ONS, *FOLDERS, "prediction", "refiner", "diffusion_model")
_NO_DELIMITER = "\x1f"
_DELIMITERS = (_NO_DELIMITER, *",;\t|")
_ITEM = re.compile(r"[^\s,]")
_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')
_ARRAY_AFTER_ARRAY = re.compile(r"\][\s,]*\[")
_MAX_FAULTS = 100  # reading stops there, since each takes time in proportion to the file
_MAX_OWN_COLUMNS = 1000
_log = logging.getLogger("sdrt")


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    fault: str = ""


def read_rows(path: Path, encoding: str | None = None) -> list[Row]:
    """Read the rows of a file. Blank ones are left out, and one that cannot be read has a `fault`."""
    readers = {".csv": _table, ".tsv": _table, **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json)}
    rows = list(readers.get(path.suffix.lower(), _plain)(read_text(path, encoding)))
    if not rows:
        raise SettingError(f"{path} has no prompts. Write one on each line.")
    _check_labels(rows)
    return [row._replace(values=_known_values(row)) for row in rows]


def _plain(text: str) -> Iterator[Row]:
    """A prompt on each line, unless the first is a header, as when a spreadsheet is saved as text."""
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    first = next(iter(lines.values()), "")
    for delimiter in _DELIMITERS:
        names = [_name(label) for label in _header(first, delimiter)]
        if "prompt" in names and (delimiter in (_NO_DELIMITER, "\t") or len(COLUMNS.keys() & names) > 1):
            return _table(text)
    if any("\t" in line and "prompt" in map(_name, _header(line, "\t")) for line in lines.values()):
        return _table(text)
    return (Row(number, {"prompt": line}, _tab_fault(line)) for number, line in lines.items())


def _tab_fault(line: str) -> str:
    return "it has a tab, as between columns; add a header that names them, or use a space" if "\t" in line else ""


class _Object(dict[str, Any]):
    """A JSON object that remembers its keys as they were written, repeats included."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.labels = [label for label, value in pairs if value is not None]


def _json(text: str) -> Iterator[Row]:
    """Objects or strings, one after another; they may be spread over lines, or stand in one array."""
    text = _without_outer_array(text)
    decoder = json.JSONDecoder(object_pairs_hook=_Object)
    position = 0
    line = 1
    faults = 0
    while faults < _MAX_FAULTS and (item := _ITEM.search(text, position)):
        line += text.count("\n", position, item.start())
        try:
            value, position = decoder.raw_decode(text, item.start())
        except (ValueError, RecursionError) as error:
            position = end if (end := text.find("\n", item.start())) >= 0 else len(text)
            yield Row(line, {}, f"it is not JSON ({getattr(error, 'msg', 'too deep')})")
            faults += 1
        else:
            yield _json_row(line, value)
        line += text.count("\n", item.start(), position)


def _without_outer_array(text: str) -> str:
    """Take the brackets off a file that is one array, so that each item is read, and reported, by its own line."""
    outline = _STRING.sub("", text).strip()
    if not outline.startswith("[") or _ARRAY_AFTER_ARRAY.search(outline):
        return text
    return text.replace("[", " ", 1).rstrip().removesuffix("]")


def _json_row(line: int, value: Any) -> Row:
    if isinstance(value, str):
        return Row(line, {"prompt": value})
    if not isinstance(value, _Object):
        return Row(line, {}, 'it must be a string, or an object such as {"prompt": "a kite", "seed": 1}')
    if twice := _repeated(value.labels):
        return Row(line, {}, f"it gives {twice} twice; remove one")
    for label, inner in value.items():
        if isinstance(inner, dict) and _name(label) not in COLUMNS and COLUMNS.keys() & map(_name, inner):
            return Row(line, {}, f"it has settings inside {label!r:.80}; put them beside the prompt")
    return Row(line, value)


def _repeated(labels: Iterable[str]) -> str | None:
    """A name that two of the labels stand for."""
    return next((name for name, count in Counter(map(_name, labels)).items() if name and count > 1), None)


def _name(label: str) -> str:
    name = re.sub(r"[\s_-]+", "_", label.strip().lower())
    return _OTHER_NAMES.get(name, name)


def _header(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _table(text: str) -> Iterator[Row]:
    """The header is the first line with a column `prompt`, and gives the delimiter."""
    lines = text.split("\n")
    for number, line in enumerate(lines[:50], start=1):
        for delimiter in _DELIMITERS:
            header = _header(line, delimiter)
            if "prompt" in map(_name, header):
                return _cells("\n".join(lines[number:]), number, header, delimiter)
    raise SettingError("the table has no column named prompt. Add a header, or name a plain list .txt.")


def _cells(text: str, above: int, header: list[str], delimiter: str) -> Iterator[Row]:
    names = [_name(label) for label in header]
    if twice := _repeated(header):
        raise SettingError(f"line {above}: two columns are named {twice}. Remove one.")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    ended = 0  # the lines that earlier rows took
    while True:
        line = above + ended + 1
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            yield Row(line, {}, f'{error}; a cell in quotes must end with one, and have "" for each inside it')
            cells = []
        ended = reader.line_num
        if any(cells[len(names) :]):
            yield Row(line, {}, f"it has more cells than the header; put text that holds {delimiter!r} in quotes")
        elif any(cells) and [_name(cell) for cell in cells] != names:
            yield Row(line, {name: cell for name, cell in zip(names, cells, strict=False) if name and cell})


def _check_labels(rows: list[Row]) -> None:
    """Refuse a name that is a slip, or another tool's for a setting. Other columns are the user's own."""
    first_lines = {label: row.line for row in reversed(rows) for label in row.values}
    own = [label for label in first_lines if _name(label) not in COLUMNS]
    if len(own) > _MAX_OWN_COLUMNS:
        raise SettingError(f"there are over {_MAX_OWN_COLUMNS} columns that are not settings, such as {own[0]!r:.80}")
    for label in own:
        try:
            if _name(label) in _NOT_BY_ROW:
                raise SettingError(f"{label} cannot change from row to row. Give it as a flag.")
            checking.refuse_misspelt(label, COLUMNS)
        except SettingError as error:
            raise SettingError(f"line {first_lines[label]}: {error}") from None
    for label in own:
        _log.warning("%.80r is not a setting, and is ignored", label)


def _known_values(row: Row) -> dict[str, Any]:
    """The row's settings, by our names and in their types."""
    named = {_name(label): value for label, value in row.values.items() if value is not None}
    values = {}
    for name, value in named.items():
        if name.endswith("prompt") and name in COLUMNS:  # as typed, even if empty
            values[name] = value
        elif name in COLUMNS and str(value).strip():
            values[name] = _typed(value.strip() if isinstance(value, str) else value, COLUMNS[name])
    return values


def _typed(value: Any, kind: Any) -> Any:
    """What is not plainly a number stays as it is, to be refused. 1,024 and 1.024 could be either of two."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if kind is int and (whole := re.fullmatch(r"([+-]?\d{1,30})([.,]00?)?", text)):
        return int(whole[1])
    if kind is float and re.fullmatch(r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|\d*,\d\d?|0,\d+)", text):
        return float(text.replace(",", "."))
    return value
