"""The process that the setting `notify` starts beside a job, to compare its ranks by reading their files.

Its arguments are the run's folder and the attempt. The URL comes as the first line of its standard input, so that `ps`
cannot show it. The next line, or the end of the input, says that the job is over.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import warnings

from trainprobe.core.errors import RecordingWarning, describe, printable
from trainprobe.exporters.base import Destination, Exporter
from trainprobe.exporters.notify import Outbox
from trainprobe.exporters.webhook import NotDelivered

_FINAL_CHECK_TIMEOUT_S = 8.0


class RankNotifier(Exporter):
    """An exporter that takes no rows, and only starts and ends the process that compares ranks for `notify`."""

    kind, only_tables = "notify", ()

    def __init__(self, url: str) -> None:
        self._url = url

    def open(self, destination: Destination) -> None:
        """Start the comparing process, and pass it the webhook's URL on its standard input."""
        arguments = [sys.executable, "-m", __name__, str(destination.folder), str(destination.attempt)]
        self._process = subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)
        assert self._process.stdin is not None
        self._process.stdin.write(f"{self._url}\n".encode())

    def close(self) -> None:
        """Tell the comparing process that the job is over, and wait a few seconds for its final check."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(b"\n", timeout=_FINAL_CHECK_TIMEOUT_S)


def main(folder: str, attempt: str) -> None:
    """Compare a live job's ranks until the job ends. Print each finding, and post it to the URL on standard input."""
    from trainprobe.analysis.diagnose.live_ranks import LiveRanks  # the training process has no need of pandas
    from trainprobe.analysis.tables import RunTables

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore", RecordingWarning)
    if hasattr(os, "nice"):
        os.nice(5)
    url, ended, run = sys.stdin.readline().strip(), threading.Event(), RunTables(folder)

    def wait_for_the_end() -> None:
        """Block until standard input has another line or is closed, then set `ended`."""
        sys.stdin.readline()
        ended.set()

    outbox = Outbox(url, run.path)
    threading.Thread(target=wait_for_the_end, daemon=True).start()
    for finding in LiveRanks(run, int(attempt)).follow(ended):
        print(f"trainprobe: {finding}. {printable(finding.advice)}", file=sys.stderr, flush=True)
        try:
            outbox.send(finding)
        except NotDelivered as error:
            print(f"trainprobe: notify: {error}", file=sys.stderr, flush=True)
    outbox.close()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Exception as error:  # noqa: BLE001 - one line, in the job's log
        print(f"trainprobe: notify no longer compares the ranks: {describe(error)}", file=sys.stderr, flush=True)
        os._exit(1)  # a normal exit would wait for the thread that is reading standard input
