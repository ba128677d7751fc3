"""Keeping secrets out of what is stored of a run: its arguments, its settings and the messages of its exceptions."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

HIDDEN = "<hidden>"
_LONGEST = 2000  # characters of a text
_SECRET_NAME = (
    r"(?:token(?!s|i[sz]|_?(?:id|type|len|count))|secret|pass(?:w|phrase|(?![a-z]))|pwd|credential|auth(?!or(?!i))|cookie|session_?id"
    r"|(?<![a-z])(?:key|pin|sig|pat|sas|dsn|jwt)(?![a-z])|(?:api|access|private|account)key|signature|webhook|notify|bearer|login)"
)
_IS_SECRET_NAME = re.compile(_SECRET_NAME, re.I)
_NO_SECRET_NAME = re.compile(
    "(pad|eos|bos|unk|sep|cls|mask|per)_token|(state|text|label|metric|column|sort)_key|^(OLD)?PWD$", re.I
)
_URL = re.compile(r"\b([a-z][a-z0-9+.-]{0,30})://(?:\S*@)?([^\s/?#'\"]*)([^\s'\"]*)", re.I)
_ASSIGNED = re.compile(
    rf"({_SECRET_NAME}[\w-]{{0,40}}['\"]?(?:\s?[=:]\s?|\s(?=['\"]))(?:(?:bearer|basic|token)\s)?)('[^']*'|\"[^\"]*\"|[^\s,;&)]+)",
    re.I,
)
_SCHEME = re.compile(r"\b((?:Bearer|Basic)\s+)[\w.~+/=-]{6,}")
_PREFIXED = re.compile(r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ|dapi)[\w.-]{8,}")
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{16,}")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?|true|false|none", re.I)


def is_secret_name(name: str) -> bool:
    return bool(_IS_SECRET_NAME.search(name)) and not _NO_SECRET_NAME.search(name)


def _looks_random(word: str) -> bool:
    """A name made of words changes seldom between letters and digits, or from a small letter to a capital."""
    changes = len(re.findall("[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])|[a-z](?=[A-Z](?![a-z]{2}))", word))
    return changes >= 4 or (len(word) >= 32 and not word.isalpha())


def _known_secrets() -> Iterator[str]:
    yield from (value for name, value in os.environ.items() if is_secret_name(name))
    yield from (value for name, value in _named_arguments(sys.argv[1:]) if is_secret_name(name))


def without_secrets(text: str) -> str:
    """Return the text, cut to a length, less each part that could be a secret. A web address keeps only its host."""
    for secret in sorted((known for known in _known_secrets() if len(known) >= 5), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = text if len(text) <= _LONGEST else text[:_LONGEST].rpartition(" ")[0] + " …"
    text = _URL.sub(lambda url: f"{url[1]}://{url[2]}{f'/{HIDDEN}' * (len(url[3]) > 1)}", text)
    text = _ASSIGNED.sub(rf"\1{HIDDEN}", _SCHEME.sub(rf"\1{HIDDEN}", text))
    return _LONG_WORD.sub(lambda word: HIDDEN if _looks_random(word[0]) else word[0], _PREFIXED.sub(HIDDEN, text))


def _named_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each value with the option that it belongs to."""
    option = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if equals and re.fullmatch(r"[-+\w.]+", name):
            option = ""
            yield name, value
        elif argument.startswith("-") and not _NUMBER.fullmatch(argument) and not is_secret_name(option):
            option = argument
        else:
            yield option, argument
            option = "" if is_secret_name(option) else option


def safe_command(arguments: Sequence[str]) -> list[str]:
    """A value that has no name, or only a letter, is kept if it is a number, a file or a plain word after no option."""
    hidden = set()
    for name, value in _named_arguments(arguments[1:]):
        is_plain = (
            _NUMBER.fullmatch(value) or os.path.exists(value) or (not name and re.fullmatch("[a-z_-]{1,12}", value))
        )
        if is_secret_name(name) or (len(name.lstrip("-")) <= 1 and not is_plain):
            hidden.add(value)

    def safe(argument: str) -> str:
        name, equals, value = argument.partition("=")
        if argument in hidden or (equals and value in hidden):
            return HIDDEN if argument in hidden else f"{name}={HIDDEN}"
        return argument[:2] + HIDDEN if re.fullmatch(r"-[pkt]\S{6,}", argument) else without_secrets(argument)

    return list(map(safe, arguments))


def safe_settings(settings: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Return the numbers, flags and short texts of a nested mapping under dotted names, less what could be secret."""
    found: dict[str, Any] = {}
    for key, given in list(settings.items())[:500]:
        name, value = (
            f"{prefix}{without_secrets(str(key))}",
            getattr(given, "value", given),
        )  # an enum stands for its value
        if is_secret_name(str(key)) and not isinstance(value, bool):
            continue
        if hasattr(value, "items") and depth < 3:
            found |= safe_settings(value, f"{name}.", depth + 1)
        elif isinstance(value, bool | int | float):
            found[name] = value
        elif isinstance(value, str) and len(value) <= 100 and len(value.split()) <= 3:  # a longer one may be a prompt
            found[name] = without_secrets(value)
        elif isinstance(value, list | tuple) and len(value) <= 8 and all(type(item) in (int, float) for item in value):
            found[name] = list(value)
    return found
