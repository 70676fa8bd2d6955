"""The text of a file of prompts, however it was saved."""

import re
from pathlib import Path

import chardet

from sdrt.errors import SdrtError, SettingError

# What editors and spreadsheets save. A few short prompts are too little to choose among rarer ones.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *(f"cp{number}" for number in (*range(1250, 1257), 874, 932, 949)),
    *("big5hkscs", "gb18030"),
)


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a file as text, with plain line ends and spaces."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SdrtError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    text = _decoded(path, raw, encoding or _detected_encoding(path, raw))
    if re.search("[\x01-\x08]", text):
        raise SettingError(f"{path} is not text. Save it as CSV, JSON Lines or plain text, in UTF-8.")
    text = re.sub("[\0\x1a\ufeff]", "", text).replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    return re.sub(r"(?m)^```\w*$", "", text)  # as copied from a chat


def _detected_encoding(path: Path, raw: bytes) -> str:
    """Name the file's encoding. A guess at a code page is often wrong for a few prompts, so it is not acted on."""
    found = chardet.detect(raw, include_encodings=_ENCODINGS, max_bytes=len(raw) + 1)["encoding"] or "utf-8"
    if found.lower().startswith("utf"):
        return found
    is_western = raw.decode(found, "replace") == raw.decode("cp1252", "replace")
    if is_western and raw.decode("utf-8", "ignore").isascii():  # and not UTF-8 with a stray byte
        return "cp1252"
    return "utf-8"  # which fails, naming the line


def _decoded(path: Path, raw: bytes, encoding: str) -> str:
    try:
        return raw.decode(encoding)
    except LookupError:
        raise SettingError(f"there is no encoding {encoding!r}. Give a name such as utf-8 or cp1251.") from None
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise SettingError(
            f"line {line} of {path} is not {encoding} text. Mend that line or save the file as UTF-8, "
            "or else name its encoding, as in --encoding cp1252 (Western), cp1251 (Cyrillic) or shift_jis."
        ) from None
