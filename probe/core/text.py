"""Decoding of text files as editors and spreadsheets save them."""

import codecs

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class TextError(ValueError):
    """A fault at a known line of a text file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def decode(data: bytes, allow_torn_end: bool = False) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Legacy code pages are refused, not guessed."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        head = data[:2]
        wide = len(head) == 2 and head.count(0) == 1
        encoding = ("utf-16-be" if head[0] == 0 else "utf-16-le") if wide else "utf-8-sig"
    try:
        return codecs.getincrementaldecoder(encoding)().decode(data, final=not allow_torn_end).lstrip("\ufeff")
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise TextError(line, "the text is not UTF-8 or UTF-16; save the file as UTF-8") from None


def storable(text: object) -> str:
    """`text` as valid Unicode: a lone surrogate, which no file format holds, is spelled out."""
    return str(text).encode("utf-8", "backslashreplace").decode()
