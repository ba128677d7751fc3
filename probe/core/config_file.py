"""Reading a TOML or JSON config file into a dict."""

import json
import re
import sys
from pathlib import Path
from typing import Any

from trainprobe.core.errors import SettingsError
from trainprobe.core.text import TextError, decode

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 256 * 1024
MAX_NESTING = 16

# Strings and comments come first, so that brackets and dots inside them are passed over.
_TOKENS = re.compile(
    r""""{3}(?:\\.|[^\\])*?"{3}|'{3}.*?'{3}|"(?:\\.|[^"\\\n])*"?|'[^'\n]*'?|#[^\n]*|[][{}.,=\n]""", re.S
)


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SettingsError(f"config file {path} cannot be read: {getattr(error, 'strerror', error)}") from None


def parse_config(path: Path, data: bytes) -> tuple[dict[str, Any], str]:
    """The file's settings and its text. A file may hold them at the top or in a `trainprobe` table."""
    if len(data) > MAX_BYTES:
        raise SettingsError(f"config file {path} is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        text = re.sub(r"\r+\n?", "\n", decode(data)).rstrip("\x1a")
        _check_nesting(text)
        is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
        values = _parse_json(text) if is_json else tomllib.loads(text)
    except json.JSONDecodeError as error:
        raise SettingsError(f"config file {path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except TextError as error:
        raise SettingsError(f"config file {path}, {error}") from None
    except ValueError as error:
        found = re.search(r"at line (\d+)", str(error))
        line = found[1] if found else text.rstrip().count("\n") + 1
        raise SettingsError(f"config file {path}, line {line}: {error}") from None
    if not isinstance(values, dict):
        raise SettingsError(f"config file {path}, line 1: expected a table of settings")
    if [key.lower() for key in values] == ["trainprobe"] and isinstance(table := next(iter(values.values())), dict):
        return table, text
    return values, text


def line_of(key: str, text: str) -> int:
    """The last line that sets `key`."""
    places = [found.start() for found in re.finditer(rf"""(?<![\w-]){re.escape(key)}["']?\s*[=:.\]]""", text)]
    lines = text.split("\n")
    numbers = [text.count("\n", 0, place) + 1 for place in places[-50:]]
    return max((number for number in numbers if not lines[number - 1].lstrip().startswith("#")), default=1)


def _parse_json(text: str) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise TextError(line_of(key, text), f"{key!r} is given twice")
            table[key] = value
        return table

    return json.loads(text, object_pairs_hook=without_repeats) if text.strip() else {}


def _check_nesting(text: str) -> None:
    """Refuse deep brackets and long dotted keys before a parser recurses into them."""
    depth = dots = 0
    for token in _TOKENS.finditer(text):
        mark = token[0][0]
        depth = max(0, depth + (mark in "[{") - (mark in "]}"))
        dots = dots + 1 if mark == "." else dots if mark in "\"'" else 0
        if depth + dots > MAX_NESTING:
            line = text.count("\n", 0, token.start()) + 1
            raise TextError(line, f"nested deeper than the limit of {MAX_NESTING} levels")
