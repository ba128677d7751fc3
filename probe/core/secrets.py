"""Redacts secrets from what is stored of a run: its arguments, its settings and the messages of its exceptions."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

HIDDEN = "<hidden>"
_MAX_TEXT_LENGTH = 2000  # in characters
_SECRET_NAME = (
    r"(?:token(?!s|i[sz]|_?(?:id|type|len|count))|secret|pass(?:w|phrase|(?![a-z]))|pwd|credential|auth(?!or(?!i))|cookie|session_?id"
    r"|(?<![a-z])(?:key|pin|sig|pat|sas|dsn|jwt)(?![a-z])|(?:api|access|private|account)key|signature|webhook|notify|bearer|login)"
)
_IS_SECRET_NAME = re.compile(_SECRET_NAME, re.I)
_NO_SECRET_NAME = re.compile(
    "(pad|eos|bos|unk|sep|cls|mask|per)_token|(state|text|label|metric|column|sort)_key|^(OLD)?PWD$", re.I
)
_URL = re.compile(r"\b([a-z][a-z0-9+.-]{0,30})://(?:\S*@)?([^\s/?#'\"]*)([^\s'\"]*)", re.I)
_SECRET_ASSIGNMENT = re.compile(
    rf"({_SECRET_NAME}[\w-]{{0,40}}['\"]?(?:\s?[=:]\s?|\s(?=['\"]))(?:(?:bearer|basic|token)\s)?)('[^']*'|\"[^\"]*\"|[^\s,;&)]+)",
    re.I,
)
_AUTH_HEADER_VALUE = re.compile(r"\b((?:Bearer|Basic)\s+)[\w.~+/=-]{6,}")
_KNOWN_TOKEN_FORMAT = re.compile(
    r"\b(?:hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ|dapi)[\w.-]{8,}"
)
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{16,}")
_NUMBER = re.compile(r"[-+]?[\d.,]+(?:e[-+]?\d+)?|true|false|none", re.I)


def is_secret_name(name: str) -> bool:
    """Return whether the name of an option, setting or environment variable suggests that it holds a secret."""
    return bool(_IS_SECRET_NAME.search(name)) and not _NO_SECRET_NAME.search(name)


def _looks_random(word: str) -> bool:
    """Return whether a word looks like a random key or token.

    A name made of words seldom switches between letters and digits, or from a small letter to a capital.
    """
    changes = len(re.findall("[A-Za-z](?=[0-9])|[0-9](?=[A-Za-z])|[a-z](?=[A-Z](?![a-z]{2}))", word))
    return changes >= 4 or (len(word) >= 32 and not word.isalpha())


def _known_secrets() -> Iterator[str]:
    """Yield the values of the environment variables and command-line options whose names suggest a secret."""
    yield from (value for name, value in os.environ.items() if is_secret_name(name))
    yield from (value for name, value in _named_arguments(sys.argv[1:]) if is_secret_name(name))


def without_secrets(text: str) -> str:
    """Return the text, truncated, with each part that could be a secret redacted. A URL keeps only its host."""
    for secret in sorted((value for value in _known_secrets() if len(value) >= 5), key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH].rpartition(" ")[0] + " …"
    text = _URL.sub(lambda url: f"{url[1]}://{url[2]}{f'/{HIDDEN}' * (len(url[3]) > 1)}", text)
    text = _SECRET_ASSIGNMENT.sub(rf"\1{HIDDEN}", _AUTH_HEADER_VALUE.sub(rf"\1{HIDDEN}", text))
    return _LONG_WORD.sub(
        lambda word: HIDDEN if _looks_random(word[0]) else word[0], _KNOWN_TOKEN_FORMAT.sub(HIDDEN, text)
    )


def _named_arguments(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield (option, value) for each value on a command line. The option is empty for a positional value."""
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
    """Return a command line with each value that could be a secret redacted.

    A value with no option, or with a one-letter option, is kept only if it is a number or an existing path, or if it is
    a plain word that follows no option.
    """
    hidden = set()
    for name, value in _named_arguments(arguments[1:]):
        is_plain = (
            _NUMBER.fullmatch(value) or os.path.exists(value) or (not name and re.fullmatch("[a-z_-]{1,12}", value))
        )
        if is_secret_name(name) or (len(name.lstrip("-")) <= 1 and not is_plain):
            hidden.add(value)

    def redact(argument: str) -> str:
        name, equals, value = argument.partition("=")
        if argument in hidden or (equals and value in hidden):
            return HIDDEN if argument in hidden else f"{name}={HIDDEN}"
        return argument[:2] + HIDDEN if re.fullmatch(r"-[pkt]\S{6,}", argument) else without_secrets(argument)

    return list(map(redact, arguments))


def safe_settings(settings: Any, prefix: str = "", depth: int = 0) -> dict[str, Any]:
    """Flatten nested settings to dotted names, keeping only numbers, flags and short texts that are not secrets."""
    flattened: dict[str, Any] = {}
    for key, raw_value in list(settings.items())[:500]:
        name, value = (
            f"{prefix}{without_secrets(str(key))}",
            getattr(raw_value, "value", raw_value),
        )  # an enum stands for its value
        if is_secret_name(str(key)) and not isinstance(value, bool):
            continue
        if hasattr(value, "items") and depth < 3:
            flattened |= safe_settings(value, f"{name}.", depth + 1)
        elif isinstance(value, bool | int | float):
            flattened[name] = value
        elif isinstance(value, str) and len(value) <= 100 and len(value.split()) <= 3:  # a longer one may be a prompt
            flattened[name] = without_secrets(value)
        elif isinstance(value, list | tuple) and len(value) <= 8 and all(type(item) in (int, float) for item in value):
            flattened[name] = list(value)
    return flattened
