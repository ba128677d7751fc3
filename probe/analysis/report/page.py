"""Rendering a report as one HTML file that holds its data, its scripts and Plotly."""

import html
import json
import re
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

_SCRIPTS = (
    *("elements", "values", "view", "scales", "charts", "heat"),
    *("findings", "sweep", "curves", "layers", "tensors", "controls", "main"),
)


def as_json(data: Any) -> str:
    return json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def render(data: dict[str, Any]) -> str:
    """Return a report's HTML page. If `data` has no `contents`, the page asks its server for them."""
    package_files = files("trainprobe.analysis.report")
    parts = {
        "title": html.escape(data["title"]),
        "connect": "'none'" if "contents" in data else "'self'",
        "style": (package_files / "page.css").read_text("utf-8"),
        "library": get_plotlyjs(),
        "data": re.sub("<(?=[/!])", r"\\u003c", as_json(data)),  # only "</" and "<!" can end a script
        "script": "\n".join((package_files / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)}}", lambda match: parts[match[1]], (package_files / "page.html").read_text("utf-8"))
