"""Reading a TOML, JSON or YAML config file into a dict."""

import json
import re
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import tomli  # unlike the standard library's copy, it refuses deep nesting at once

from trainprobe.core.errors import SettingsError
from trainprobe.core.text import TextError, decode

MAX_BYTES = 256 * 1024
MAX_NESTING = 16
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


def read_bytes(path: Path) -> bytes:
    """Return a config file's bytes, up to one past the size limit. Raise `SettingsError` if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise SettingsError(f"config file {path} cannot be read: {getattr(error, 'strerror', error)}") from None


def parse_config(path: Path, data: bytes) -> tuple[dict[str, Any], str]:
    """Parse a config file's bytes, and return its unchecked settings and its text, or raise `SettingsError`.

    The settings may be at the top level or in a `trainprobe` table.
    """
    if len(data) > MAX_BYTES:
        raise SettingsError(f"config file {path} is larger than the limit of {MAX_BYTES // 1024} KiB")
    try:
        text = re.sub(r"\r+\n?", "\n", decode(data)).rstrip("\x1a")
        parse = _PARSERS.get(path.suffix.lower()) or (_parse_json if text.lstrip().startswith("{") else _parse_toml)
        values = parse(text)
        _check_nesting(values)
    except TextError as error:
        raise SettingsError(f"config file {path}, {error}") from None
    except RecursionError:
        raise SettingsError(f"config file {path}: {_TOO_DEEP}") from None
    except ValueError as error:
        raise SettingsError(f"config file {path}: {error}") from None
    if not isinstance(values, dict):
        raise SettingsError(f"config file {path}, line 1: expected a table of settings")
    if [str(key).lower() for key in values] == ["trainprobe"] and isinstance(
        table := next(iter(values.values())), dict
    ):
        return table, text
    return values, text


def line_of(key: str, text: str) -> int:
    """Return the number of the last line that sets `key` in a config file's text, or 1 if none does."""
    offsets = [match.start() for match in re.finditer(rf"""(?<![\w-]){re.escape(key)}["']?\s*[=:.\]]""", text)]
    lines = text.split("\n")
    numbers = [text.count("\n", 0, offset) + 1 for offset in offsets[-50:]]
    return max((number for number in numbers if not lines[number - 1].lstrip().startswith("#")), default=1)


def _parse_toml(text: str) -> Any:
    """Parse TOML text. Raise `TextError` with the line of a mistake."""
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise TextError(min(error.lineno, text.rstrip().count("\n") + 1), error.msg) from None


def _parse_json(text: str) -> Any:
    """Parse JSON text, which may be empty. Raise `TextError` with the line of a mistake or a repeated key."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """Return a JSON object's pairs as a dict, or raise `TextError` if a key is repeated."""
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise TextError(line_of(key, text), f"{key!r} is given twice")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=without_repeats) if text.strip() else {}
    except json.JSONDecodeError as error:
        raise TextError(error.lineno, f"not valid JSON: {error.msg}") from None


def _parse_yaml(text: str) -> Any:
    """Parse YAML text safely, within the limits on depth and size. Raise `TextError` with the line of a mistake."""
    from ruamel import yaml

    loader = yaml.YAML(typ="safe", pure=True)
    loader.max_depth = MAX_NESTING + 1
    try:
        root = loader.compose(text)
        _expanded_size(root, {})
        values = None if root is None else loader.constructor.construct_document(root)
    except yaml.composer.MaxDepthExceededError:
        raise ValueError(_TOO_DEEP) from None
    except (yaml.error.YAMLError, TypeError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise TextError(1 if mark is None else mark.line + 1, f"not valid YAML: {problem}") from None
    return {} if values is None else values


def _expanded_size(node: Any, sizes: dict[int, int | None]) -> int:
    """Return the size of a YAML node with its aliases expanded. Raise if it is too large, cyclic, or repeats a key.

    Aliases and merge keys can make a short file stand for any amount of text. `sizes` caches the results by node id.
    """
    if id(node) not in sizes:
        sizes[id(node)], kind = None, getattr(node, "id", None)
        if kind == "mapping":
            # The parser's own error would show both values.
            keys = Counter(key.value for key, _ in node.value if key.id == "scalar")
            for key, _ in reversed(node.value):
                if key.id == "scalar" and keys[key.value] > 1:
                    raise TextError(key.start_mark.line + 1, f"{key.value!r} is given twice")
        children = chain.from_iterable(node.value) if kind == "mapping" else node.value if kind == "sequence" else ()
        text_length = len(node.value) if kind == "scalar" else 0
        sizes[id(node)] = max(text_length, 1) + sum(_expanded_size(child, sizes) for child in children)
    if (size := sizes[id(node)]) is None:  # the node contains itself
        raise ValueError(_TOO_DEEP)
    if size > MAX_BYTES:
        raise ValueError(f"its aliases stand for more than the limit of {MAX_BYTES // 1024} KiB")
    return size


_PARSERS = {".json": _parse_json, ".yaml": _parse_yaml, ".yml": _parse_yaml}


def _check_nesting(values: Any) -> None:
    """Raise ValueError if parsed dicts and lists are nested deeper than `MAX_NESTING`."""
    level = [values]
    for _ in range(MAX_NESTING + 1):
        children = (
            value.values() if isinstance(value, dict) else value for value in level if isinstance(value, dict | list)
        )
        level = list(chain.from_iterable(children))
    if any(isinstance(value, dict | list) for value in level):
        raise ValueError(_TOO_DEEP)
