"""Posting one finding to a URL, which is a secret, in the form that its receiver takes."""

import base64
import contextlib
import html
import json
import logging
import math
import re
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from trainprobe.core.errors import printable
from trainprobe.core.schema.findings import Finding, without_source

_TIMEOUT_S = 2.5
_APPRISE_LOCK = threading.Lock()
_LONGEST_TEXT = 2000  # Discord's limit


class NotDelivered(Exception):
    """A post failed. `may_pass` says whether the failure may be temporary. The message holds no part of the URL."""

    def __init__(self, reason: str, may_pass: bool = True, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        self.may_pass, self.retry_after_s = may_pass, retry_after_s


class NotAnswered(Exception):
    """A post was sent and got no answer, so it may have arrived."""


class _ChatService(NamedTuple):
    """A chat service's webhook format. It is recognised by the URL's path, so that it is also known behind a relay."""

    path: str
    body: Callable[[str], dict[str, Any]]
    error_key: str | None = None  # the key of the error code with which it refuses a post in a response of status 200


def _adaptive_card(text: str) -> dict[str, Any]:
    """Return the body of a Microsoft Teams message that shows `text`."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}  # it reads no Markdown
    card = {"type": "AdaptiveCard", "version": "1.4", "body": [block]}
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return {"type": "message", "attachments": [attachment]}


# Apprise takes neither Feishu's nor DingTalk's own URLs, misses DingTalk's refusals, and does not pass on Retry-After.
_CHAT_SERVICES = {
    "Feishu, Lark": _ChatService(
        "/open-apis/bot/v2/hook/", lambda text: {"msg_type": "text", "content": {"text": text}}, "code"
    ),
    "DingTalk, WeCom": _ChatService(
        "/(robot|cgi-bin/webhook)/send$", lambda text: {"msgtype": "text", "text": {"content": text}}, "errcode"
    ),
    "Discord": _ChatService(
        r"/api/(v\d+/)?webhooks/\d+/[^/]+/?$", lambda text: {"content": text, "allowed_mentions": {"parse": []}}
    ),
    "Teams": _ChatService("/workflows/[^/]+/triggers/|^/webhookb2/", _adaptive_card),
}


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A handler that refuses redirects, since one would turn the POST into a GET and lose the finding."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _is_http(url: str) -> bool:
    return urlsplit(url).scheme in ("http", "https")


def check_url(url: str) -> None:
    """Raise ValueError for a URL that is neither a webhook nor that of a service that Apprise knows."""
    if not _is_http(url):
        with _apprise_client(url):
            pass


def post(url: str, finding: Finding, run: Path) -> None:
    """Try once to deliver a finding to a webhook or an Apprise service, without the user's code that it quotes.

    Raise NotDelivered if that fails, and NotAnswered if the receiver does not answer in time.
    """
    finding = replace(finding, message=without_source(finding.message))
    text = f"trainprobe: {printable(run.name)}: {finding}. {printable(finding.advice)}".rstrip()
    # Chat services read markup, and some call everyone at a bare `@channel`. A space of no width prevents that.
    text = html.escape(text, quote=False).replace("@", "@\u200b")
    if not _is_http(url):
        with _apprise_client(url) as client:
            if not client.notify(text, notify_type="failure" if finding.severity == "error" else "warning"):
                raise NotDelivered("the receiver did not take it")
    elif chat := next((chat for chat in _CHAT_SERVICES.values() if re.search(chat.path, urlsplit(url).path)), None):
        _post_json(url, chat.body(text[:_LONGEST_TEXT]), chat.error_key)
    else:
        figures = {key: value if math.isfinite(value) else None for key, value in finding.figures.items()}
        _post_json(url, asdict(finding) | {"figures": figures, "run": run.name, "text": text}, "errcode")


def _post_json(url: str, body: dict[str, Any], error_key: str | None) -> None:
    """POST `body` as JSON, with any login in the URL as basic authentication. Raise NotDelivered or NotAnswered.

    A code other than 0 under `error_key` in the response counts as a refusal.
    """
    parts, headers = urlsplit(url), {"Content-Type": "application/json", "User-Agent": "trainprobe"}
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S) as response:
            answer = response.read(1 << 16) if error_key else b""
    except urllib.error.HTTPError as error:
        may_pass, wait_s = (
            error.code >= 500 or error.code == 429,
            _parse_retry_after(error.headers.get("Retry-After", "")),
        )
        raise NotDelivered(f"the receiver answered {error.code}", may_pass, wait_s) from None
    except TimeoutError:  # a timeout while connecting is wrapped in a URLError instead
        raise NotAnswered("the receiver did not answer in time") from None
    except (OSError, HTTPException, ValueError) as error:
        raise NotDelivered(
            f"the receiver cannot be reached: {type(getattr(error, 'reason', error)).__name__}"
        ) from None
    with contextlib.suppress(ValueError, TypeError, LookupError):
        if code := int(json.loads(answer)[error_key]):
            raise NotDelivered(f"the receiver refused it with code {code}", may_pass=False)


def _parse_retry_after(retry_after: str) -> float | None:
    """Return the wait that a Retry-After header asks for, which is a number of seconds or a date."""
    with contextlib.suppress(ValueError):
        is_number = re.fullmatch(r"\d{1,6}(\.\d+)?", retry_after)
        return float(retry_after) if is_number else max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return None


def _is_apprise_idle(_: logging.LogRecord) -> bool:
    return not _APPRISE_LOCK.locked()


@contextlib.contextmanager
def _apprise_client(url: str) -> Iterator[Any]:
    """Yield an Apprise client for the URL. Raise ValueError for an unknown service.

    Apprise and urllib3 log the URL from threads of their own, so their logs are dropped while the client is in use.
    """
    import apprise

    for name in ("apprise", "urllib3.connectionpool"):
        logging.getLogger(name).addFilter(_is_apprise_idle)
    with _APPRISE_LOCK:
        if not (client := apprise.Apprise(url, apprise.AppriseAsset(async_mode=False))):
            raise ValueError("expected a URL that starts with https:// or http://, or one of a service of Apprise")
        yield client
