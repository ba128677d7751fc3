"""The setting `notify`: each warning or error finding is posted to a URL once, with retries if that fails."""

import contextlib
import hashlib
import threading
import time
from pathlib import Path

import pyarrow as pa
import tenacity

from trainprobe.core.schema.findings import Finding, finding_from
from trainprobe.exporters.base import Destination, Exporter
from trainprobe.exporters.webhook import NotAnswered, NotDelivered, post

_QUICK_TRIES, _QUICK_PAUSE_S = 3, 1.0
_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 300.0
LAST_WAIT_S = 30.0  # the longest Retry-After that is waited for when the run ends
# the folder of marker files by which ranks agree who posts a finding
_CLAIMS = ".notified"


def _should_retry_soon(error: BaseException) -> bool:
    """Return whether a post failed for a reason that may be temporary, and the receiver asked for no pause."""
    return isinstance(error, NotDelivered) and error.may_pass and error.retry_after_s is None


class Outbox:
    """Posts findings to a URL. A failed post is retried with exponential backoff, and a last time at `close`."""

    def __init__(self, url: str, run: Path) -> None:
        self._url, self._run_folder, self._closed = url, run, threading.Event()
        self._retrying: dict[threading.Thread, Finding] = {}
        self._not_before = 0.0  # the monotonic time until which the receiver has asked for a pause

    def send(self, finding: Finding) -> None:
        """Post a warning or error finding, unless another rank has. If a few quick tries fail, retry in a thread.

        Raise NotDelivered if those tries fail, unless the receiver has only asked for a pause. A post that got no
        answer may have arrived, so it is not retried.
        """
        if finding.severity == "info" or not self._claim(finding):
            return
        quick_tries = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(_QUICK_TRIES),
            wait=tenacity.wait_fixed(_QUICK_PAUSE_S),
            retry=tenacity.retry_if_exception(_should_retry_soon),
            reraise=True,
        )
        try:
            quick_tries(self._post, finding)
        except NotAnswered as error:
            raise NotDelivered(f"{finding.rule} of step {finding.step} may not have arrived: {error}") from None
        except NotDelivered as error:
            thread = threading.Thread(
                target=self._retry_with_backoff, args=(finding,), name="trainprobe-notify", daemon=True
            )
            self._retrying[thread] = finding
            with contextlib.suppress(RuntimeError):  # no thread starts while Python exits, and `close` posts it
                thread.start()
            if error.retry_after_s is None:
                raise NotDelivered(f"{finding.rule} of step {finding.step} is not posted yet: {error}") from None

    def close(self) -> None:
        """Stop the retry threads, and try the undelivered findings a last time. Raise if any is lost."""
        self._closed.set()
        deadline = time.monotonic() + LAST_WAIT_S
        for thread in list(self._retrying):
            if thread.is_alive():
                thread.join()
        last_tries = tenacity.Retrying(
            stop=lambda _: not time.monotonic() < self._not_before < deadline,
            wait=lambda _: max(self._not_before - time.monotonic(), 0),
            retry=tenacity.retry_if_exception_type(NotDelivered),
            reraise=True,
        )
        lost = []
        for finding in self._retrying.values():
            try:
                if time.monotonic() > deadline:
                    raise NotDelivered("the run ended first")
                last_tries(self._post, finding)
            except (NotDelivered, NotAnswered) as error:
                lost.append(f"{finding.rule} of step {finding.step} was not posted: {error}")
        if lost:
            raise NotDelivered("; ".join(lost))

    def _post(self, finding: Finding) -> None:
        """Try once to post a finding. During a pause that the receiver has asked for, raise NotDelivered instead."""
        if (wait_s := self._not_before - time.monotonic()) > 0:
            raise NotDelivered(f"the receiver asks for a pause of {wait_s:.0f} s", retry_after_s=wait_s)
        try:
            post(self._url, finding, self._run_folder)
        except NotDelivered as error:
            if error.retry_after_s is not None:
                self._not_before = time.monotonic() + max(error.retry_after_s, _QUICK_PAUSE_S)
            raise

    def _claim(self, finding: Finding) -> bool:
        """Claim a finding with a marker file in the run's folder, and return whether this rank is the first."""
        key = repr((finding.attempt, finding.optimizer, finding.rule, finding.step, finding.scope, finding.advice))
        claim = self._run_folder / _CLAIMS / hashlib.sha256(key.encode()).hexdigest()[:20]
        try:
            claim.parent.mkdir(exist_ok=True)
            claim.touch(exist_ok=False)
        except OSError as error:  # any other error, such as a full disk, must not prevent the post
            return not isinstance(error, FileExistsError)
        return True

    def _retry_with_backoff(self, finding: Finding) -> None:
        """Post a finding again after ever longer pauses, until it has been sent or the outbox closes."""
        pause_s = _FIRST_RETRY_S
        while not self._closed.wait(asked_s if (asked_s := self._not_before - time.monotonic()) > 0 else pause_s):
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)
            with contextlib.suppress(NotDelivered):
                with contextlib.suppress(NotAnswered):
                    self._post(finding)
                del self._retrying[threading.current_thread()]
                return


class Notifier(Exporter):
    """The exporter that posts one rank's findings."""

    kind, only_tables, _closing_s = "notify", ("findings",), LAST_WAIT_S

    def __init__(self, url: str) -> None:
        self._url = url

    def open(self, destination: Destination) -> None:
        self._outbox = Outbox(self._url, destination.folder)

    def write(self, table: str, rows: pa.Table) -> None:
        """Post each finding among the rows. Raise the last failure, once all have been tried."""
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
