"""One HTML file with its data, its script and the chart library in it."""

import html
import json
import re
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs


def render(data: dict[str, Any]) -> str:
    own = files("trainprobe.analysis.report")
    parts = {
        "title": html.escape(data["title"]),
        "style": (own / "page.css").read_text("utf-8"),
        "library": get_plotlyjs(),
        "data": json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        "script": (own / "page.js").read_text("utf-8"),
    }
    return re.sub(r"\{\{(\w+)}}", lambda found: parts[found[1]], (own / "page.html").read_text("utf-8"))
