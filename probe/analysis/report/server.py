"""`trainprobe report --serve`: a server from which the report's page reads exact rows and follows live runs."""

import contextlib
import secrets
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from trainprobe.analysis.report import page
from trainprobe.analysis.report.live import LiveReport
from trainprobe.analysis.run import Run
from trainprobe.core.errors import RunError, describe


class ReportServer(ThreadingHTTPServer):
    """The HTTP server of a live report. It listens on localhost, with a secret in its URL to keep other users out."""

    def __init__(self, runs: list[Run], port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise RunError(f"--port: cannot listen on {port}: {error.strerror}") from None
        self.secret = secrets.token_urlsafe(12)
        self.url = f"http://127.0.0.1:{self.server_port}/{self.secret}/"
        self.report = LiveReport(runs)

    def server_close(self) -> None:
        super().server_close()
        if hasattr(self, "report"):
            self.report.close()

    def answer(self, route: str, query: dict[str, str]) -> Any:
        """Return the data that the page asks for, or None for an unknown route."""
        span = range(int(query["first"]), int(query["last"]) + 1) if "first" in query else None
        with self.report.lock:
            if route in ("", "outline"):
                return self.report.outline(int(query.get("after", 0)))
            if route in ("curves", "grid"):
                return (self.report.curves if route == "curves" else self.report.grid)(int(query["track"]), span)
            return self.report.tensor(int(query["track"]), query["label"], span) if route == "tensor" else None


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer

    def do_GET(self) -> None:
        """Answer a request whose path has the server's secret with the page or with JSON, and any other with 404."""
        address = urlsplit(self.path)
        secret, _, route = address.path[1:].partition("/")
        try:
            has_secret = secrets.compare_digest(secret.encode(), self.server.secret.encode())
            answer = self.server.answer(route, dict(parse_qsl(address.query, True))) if has_secret else None
        except (LookupError, ValueError, RunError, OSError) as error:
            self._send(HTTPStatus.BAD_REQUEST, "text/plain", describe(error))
            return
        if answer is None:
            self._send(HTTPStatus.NOT_FOUND, "text/plain", "Open the address that trainprobe report printed.")
        else:
            self._send(
                HTTPStatus.OK,
                *(("application/json", page.as_json(answer)) if route else ("text/html", page.render(answer))),
            )

    def _send(self, status: HTTPStatus, content_type: str, text: str) -> None:
        """Send a complete HTTP response, ignoring a client that has disconnected."""
        body = text.encode()
        headers = {
            "Content-Type": f"{content_type}; charset=utf-8",
            "Content-Length": len(body),
            "Cache-Control": "no-store",
        }
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, in place of the base class's line for each request."""
        pass
