"""The text of a file of prompts, however it was saved."""

import json
import logging
import re
from pathlib import Path

import charset_normalizer

from sdrt.errors import SdrtError, SettingError

_CODE_PAGES = [*(f"cp{number}" for number in (*range(1250, 1258), 874, 932, 949, 950)), "gb18030"]
# Western text has single accented letters among ASCII ones. These are bytes that Windows-1252 lacks, Shift-JIS's
# kana, and whole words of another script.
_NOT_WESTERN = re.compile(rb"[\x81-\x83\x8d\x8f\x90\x9d]|[\x80-\xff]{3}|[\xc0-\xff] [\xc0-\xff]{2}")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Read a file as text, with plain line ends and spaces."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise SdrtError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    text = _decoded(path, raw, encoding)
    if re.search("[\x01-\x08]", text):
        raise SettingError(f"{path} is not text. Save it as CSV, JSON Lines or plain text, in UTF-8.")
    text = re.sub("[\0\x1a\ufeff]", "", text).replace("\N{NO-BREAK SPACE}", " ")
    text = re.sub(r"\r{1,2}\n|\r", "\n", text)
    return re.sub(r"(?m)^```\w*$", "", text)  # as copied from a chat


def _decoded(path: Path, raw: bytes, encoding: str | None) -> str:
    """Unicode and Excel's Windows-1252 need no `encoding`. A few prompts are too little to tell others for certain."""
    try:
        return raw.decode(encoding or json.detect_encoding(raw))  # which tells the forms of Unicode apart
    except LookupError:
        raise SettingError(f"there is no encoding {encoding!r}. Give a name such as utf-8 or cp1251.") from None
    except UnicodeDecodeError as error:
        has_utf8 = not raw.decode(errors="ignore").isascii()
        if encoding or error.encoding != "utf-8" or has_utf8 or _NOT_WESTERN.search(raw):
            line = len(error.object[: error.start + 1].splitlines())
            guess = charset_normalizer.from_bytes(raw, cp_isolation=_CODE_PAGES).best()
            raise SettingError(
                f"line {line} of {path} is not {encoding or error.encoding} text. Mend that line or save the file as "
                f"UTF-8, or else name its encoding, as in --encoding {guess.encoding if guess else 'cp1251'}."
            ) from None
    logging.getLogger("sdrt").warning("%s is not Unicode, and is read as Windows-1252; --encoding names another", path)
    return raw.decode("cp1252")
