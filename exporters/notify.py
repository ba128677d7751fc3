"""The setting `notify`: each warning and error is posted to a URL, which is a secret."""

import base64
import contextlib
import hashlib
import html
import json
import math
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from dataclasses import asdict, replace
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes, urlsplit

import pyarrow as pa

from trainprobe.core.errors import printable
from trainprobe.core.schema.findings import Finding, finding_from, without_source
from trainprobe.exporters.base import Destination, Exporter

_TIMEOUT_S, _PAUSES_S = 2.5, (0.0, 1.0, 1.0)
_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 300.0
_LAST_LOOK_S = 8.0
_CLAIMS = ".notified"
_RANK_NOTIFIER = "trainprobe.analysis.rank_notifier"


class NotDelivered(Exception):
    """Its message holds no part of the URL."""


class NotAnswered(NotDelivered):
    """It may have arrived."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """One would turn the POST into a GET, and lose the finding."""

    def redirect_request(self, *_: Any) -> None:
        return None


def _inert(text: str) -> str:
    """Chat services read markup, and some call everyone at a bare `@channel`. A space of no width prevents that."""
    return html.escape(text, quote=False).replace("@", "@\u200b")


def post(url: str, finding: Finding, run: Path) -> None:
    finding = replace(finding, message=without_source(finding.message))
    text = f"trainprobe: {printable(run.name)}: {finding}. {printable(finding.advice)}".rstrip()
    figures = {key: value if math.isfinite(value) else None for key, value in finding.figures.items()}
    body = asdict(finding) | {"figures": figures, "run": run.name, "text": _inert(text)}
    parts, headers = urlsplit(url), {"Content-Type": "application/json", "User-Agent": "trainprobe"}
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote_to_bytes(login)).decode()}"
    request = urllib.request.Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
    for pause in _PAUSES_S:
        time.sleep(pause)
        try:
            urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
            return
        except urllib.error.HTTPError as error:
            trouble = f"the receiver answered {error.code}"
            if error.code < 500 and error.code != 429:
                break
        except (OSError, HTTPException, ValueError) as error:
            trouble = f"the receiver cannot be reached: {type(cause := getattr(error, 'reason', error)).__name__}"
            if isinstance(cause, TimeoutError):
                raise NotAnswered(trouble) from None
    raise NotDelivered(trouble)


class Outbox:
    """What cannot be delivered is tried again, ever less often, until it is closed."""

    def __init__(self, url: str, run: Path) -> None:
        self._url, self._run, self._closed = url, run, threading.Event()

    def send(self, finding: Finding) -> None:
        """Raises NotDelivered if the first try fails."""
        if finding.severity != "info" and self._claim(finding):
            try:
                post(self._url, finding, self._run)
            except NotAnswered:
                raise
            except NotDelivered as error:
                threading.Thread(target=self._retry, args=(finding,), name="trainprobe-notify", daemon=True).start()
                raise NotDelivered(f"{finding.rule} of step {finding.step} is not posted yet: {error}") from None

    def close(self) -> None:
        self._closed.set()

    def _claim(self, finding: Finding) -> bool:
        """All ranks may find the same. Of those that share the run's folder, only the first says so."""
        key = repr((finding.attempt, finding.optimizer, finding.rule, finding.step, finding.scope, finding.advice))
        claim = self._run / _CLAIMS / hashlib.sha256(key.encode()).hexdigest()[:20]
        try:
            claim.parent.mkdir(exist_ok=True)
            claim.touch(exist_ok=False)
        except OSError as error:  # any other, such as a full disk, must not keep the news back
            return not isinstance(error, FileExistsError)
        return True

    def _retry(self, finding: Finding) -> None:
        pause = _FIRST_RETRY_S
        while not self._closed.wait(pause):
            try:
                post(self._url, finding, self._run)
                return
            except NotAnswered:
                return
            except NotDelivered:
                pause = min(2 * pause, _LONGEST_RETRY_S)


class Notifier(Exporter):
    """One rank of a job `compares_ranks`, in a process of its own that reads the files."""

    kind, only_tables = "notify", ("findings",)

    def __init__(self, url: str, compares_ranks: bool) -> None:
        self._url, self._compares_ranks = url, compares_ranks
        self._process: subprocess.Popen[bytes] | None = None

    def open(self, destination: Destination) -> None:
        self._outbox = Outbox(self._url, destination.folder)
        if self._compares_ranks:
            arguments = [sys.executable, "-m", _RANK_NOTIFIER, str(destination.folder), str(destination.attempt)]
            self._process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
            self._tell(self._url)

    def write(self, table: str, rows: pa.Table) -> None:
        failure = None
        for row in rows.to_pylist():
            try:
                self._outbox.send(finding_from(row))
            except NotDelivered as error:
                failure = error
        if failure is not None:
            raise failure

    def close(self) -> None:
        self._outbox.close()
        if self._process is not None:
            self._tell("")
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_LAST_LOOK_S)

    def _tell(self, line: str) -> None:
        """On its standard input, which no list of processes shows."""
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(BrokenPipeError):
                self._process.stdin.write(f"{line}\n".encode())
