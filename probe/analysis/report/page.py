"""One HTML file with its data, its scripts and the chart library in it."""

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
    """Without `contents`, the page asks its server for them."""
    own = files("trainprobe.analysis.report")
    parts = {
        "title": html.escape(data["title"]),
        "connect": "'none'" if "contents" in data else "'self'",
        "style": (own / "page.css").read_text("utf-8"),
        "library": get_plotlyjs(),
        "data": re.sub("<(?=[/!])", r"\\u003c", as_json(data)),  # only those two can end a script
        "script": "\n".join((own / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    }
    return re.sub(r"\{\{(\w+)}}", lambda found: parts[found[1]], (own / "page.html").read_text("utf-8"))
