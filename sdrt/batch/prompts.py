"""Reading a file of prompts, as text, CSV or JSON Lines."""

import codecs
import csv
import difflib
import io
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sdrt import settings
from sdrt.errors import SdrtError, SettingError

COLUMNS: dict[str, Any] = {**settings.TYPES, "name": str, "init_img": str, "mask": str}
_OTHER_NAMES = {
    **{"prompts": "prompt", "negative": "negative_prompt", "cfg": "cfg_scale", "sampler": "sampling_method"},
    **dict.fromkeys(["output", "file", "filename"], "name"),
}
_MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "utf-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "utf-16"),
}
_NO_DELIMITER = "\x1f"
_log = logging.getLogger("sdrt")


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    fault: str = ""


def read_rows(path: Path) -> list[Row]:
    """Blank rows are left out, and a row that cannot be read has a `fault`."""
    readers = {".csv": _table, ".tsv": _table, **dict.fromkeys([".jsonl", ".ndjson", ".json"], _json)}
    rows = list(readers.get(path.suffix.lower(), _lines)(_decoded(path)))
    if not rows:
        raise SettingError(f"{path} has no prompts. Write one on each line.")
    return _with_known_names(rows)


def _decoded(path: Path) -> str:
    """With plain line ends and spaces."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SdrtError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    zeros = {"utf-16-be": raw[::2].count(0), "utf-16-le": raw[1::2].count(0), "utf-8-sig": len(raw) / 4}
    unmarked = max(zeros, key=zeros.__getitem__)
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), unmarked)
    try:
        text = raw.decode(encoding)
    except UnicodeError:
        text = raw.decode("cp1252", errors="replace")
        _log.warning("%s is not Unicode, and is read as Windows-1252; save it as UTF-8 if that is wrong", path)
    if re.search("[\x01-\x08]", text):
        raise SettingError(f"{path} is not text. Save it as CSV, JSON Lines or plain text, in UTF-8.")
    text = re.sub(r"\r+\n|\r", "\n", re.sub("[\0\x1a\ufeff]", "", text)).replace("\N{NO-BREAK SPACE}", " ")
    return re.sub(r"(?m)^```\w*$", "", text)  # as copied from a chat


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    return ((number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip())


def _lines(text: str) -> Iterator[Row]:
    return (Row(number, {"prompt": line}) for number, line in _numbered(text))


def _json(text: str) -> Iterator[Row]:
    """Objects or strings, one after another; they may be spread over lines, or stand in an array."""
    decoder, between, position, line = json.JSONDecoder(), re.compile(r"[\s,\[\]]*"), 0, 1
    while (start := between.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            value, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            position = text.find("\n", start) if "\n" in text[start:] else len(text)
            yield Row(line, {}, f"it is not JSON ({getattr(error, 'msg', 'too deep')})")
            continue
        values = {"prompt": value} if isinstance(value, str) else value
        yield Row(line, values) if isinstance(values, dict) else Row(line, {}, "it must be an object or a string")
        line += text.count("\n", start, position)


def _name(label: str) -> str:
    name = re.sub(r"[\s_-]+", "_", label.strip().lower())
    return _OTHER_NAMES.get(name, name)


def _table(text: str) -> Iterator[Row]:
    """The header is the first line with a column `prompt`, and gives the delimiter."""
    lines = text.split("\n")
    for number, line in enumerate(lines[:50], start=1):
        for delimiter in (_NO_DELIMITER, *",;\t|"):
            header = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            if "prompt" in map(_name, header):
                return _cells("\n".join(lines[number:]), number, header, delimiter)
    raise SettingError("the table has no column named prompt. Add a header, or name a plain list .txt.")


def _cells(text: str, above: int, header: list[str], delimiter: str) -> Iterator[Row]:
    names = [_name(label) for label in header]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise SettingError(f"line {above}: two columns are named {twice[0]}. Remove one.")
    reader, ended = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True), 0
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


def _with_known_names(rows: list[Row]) -> list[Row]:
    """A name that is nearly a setting's is taken for a slip. Other columns are the user's own."""
    labels = {label: row.line for row in reversed(rows) for label in row.values if _name(label) not in COLUMNS}
    for label, line in labels.items():
        if near := difflib.get_close_matches(_name(label), COLUMNS, 1, 0.75):
            raise SettingError(f"line {line}: there is no setting {label!r}. Write {near[0]}, or remove it.")
        _log.warning("%r is not a setting, and is ignored", label)
    named = ({_name(label): x for label, x in row.values.items() if x is not None} for row in rows)
    typed = ({name: _typed(x, COLUMNS[name]) for name, x in each.items() if name in COLUMNS} for each in named)
    return [row._replace(values=values) for row, values in zip(rows, typed, strict=True)]


def _typed(value: Any, kind: Any) -> Any:
    """What is not plainly a number stays as it is, to be refused. 1,024 and 1.024 could be either of two."""
    text = str(value).strip().replace("\N{MINUS SIGN}", "-")
    if kind is int and (whole := re.fullmatch(r"([+-]?\d{1,30})([.,]00?)?", text)):
        return int(whole[1])
    if kind is float and re.fullmatch(r"[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|\d*,\d\d?|0,\d+)", text):
        return float(text.replace(",", "."))
    return value
