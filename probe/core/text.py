"""Decodes text that is read from files, and makes text safe to store in them."""

import codecs
import json


class TextError(ValueError):
    """An error at a known line of a text file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def decode(data: bytes, allow_torn_end: bool = False) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Legacy code pages raise `TextError`.

    With `allow_torn_end`, an incomplete character at the end is dropped.
    """
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    try:
        return decoder.decode(data, final=not allow_torn_end).lstrip("\ufeff")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise TextError(line, "the text is not UTF-8 or UTF-16; save the file as UTF-8") from None


def storable(text: object) -> str:
    """Return `text` as valid Unicode, with each lone surrogate escaped, since no file format can hold one."""
    return str(text).encode("utf-8", "backslashreplace").decode()
