import traceback
from pathlib import Path

import pytest

from trainprobe import SettingsError
from trainprobe.core.config.settings import Settings

YAML = """---
# a comment
trainprobe:
  Every: 2
  include: ["*.权重"]
  rules:
    grad_vanishing: {ratio: 1e-6}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["a.yaml", "a.YML"])
def test_yaml(name, newline, encoding):
    Path(name).write_bytes(YAML.replace("\n", newline).encode(encoding))
    assert Settings.of(name) == Settings(every=2, include=("*.权重",), rules={"grad_vanishing": {"ratio": 1e-6}})


ALIASES = "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
MERGES = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12))


@pytest.mark.parametrize(
    "text",
    ["notify: URL\nnotify: URL\n", "notify: [URL\n", "notify: URL: 1\n", "every: URL\n", "URL: 1\n", "notify URL\n"],
)
def test_no_error_shows_a_url(text):
    Path("a.yaml").write_text(text.replace("URL", "https://example.org/hunter2"))
    with pytest.raises(SettingsError) as caught:
        Settings.of("a.yaml")
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("start: 1\nevry: 2\n", "line 2: unknown setting 'evry'"),
        ("every: 1\nevery: 2\n", "line 2: 'every' is given twice"),
        ("start: 1\nexclude: *.bias\n", "line 2: not valid YAML"),
        ("out: !!python/name:os.system\n", "line 1: not valid YAML"),
        ("- every\n", "expected a table"),
        ("exact: maybe\n", "expected true or false"),
        ("[" * 100_000, "nested deeper"),
        ("a: &a [*a]\n", "nested deeper"),
        (ALIASES, "aliases stand for more than"),
        (MERGES, "aliases stand for more than"),
        (f"out: &s {'x' * 100_000}\nevery: [{'*s, ' * 400}]\n", "aliases stand for more than"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_yaml(text, message):
    Path("a.yaml").write_text(text)
    with pytest.raises(SettingsError, match=message):
        Settings.of("a.yaml")


@pytest.mark.parametrize("name", ["a.yaml", "a.json", "a.toml"])
def test_an_empty_file(name):
    Path(name).write_text("\n")
    assert Settings.of(name) == Settings()
