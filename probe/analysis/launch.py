"""What a run's manifests say of how it was started, and of how it ended."""

from pathlib import Path
from typing import Any

from trainprobe.endings.record import FINISHED
from trainprobe.exporters.store.liveness import ending_of


def tags_of(manifests: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the run's tags. A later attempt's replace those of the same name."""
    return {name: tag for manifest in manifests for name, tag in (manifest["settings"].get("tags") or {}).items()}


def last_ending(root: Path, manifests: list[dict[str, Any]]) -> str:
    """Return how the last attempt ended: `finished` if all its ranks did, and otherwise the first other ending."""
    endings = (ending_of(root, manifest) for manifest in manifests if manifest["attempt"] == manifests[-1]["attempt"])
    return next((ending for ending in endings if ending != FINISHED), FINISHED)


def launch_facts(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return the settings, tags, versions, devices and command in a manifest, as a flat dict with dotted keys."""
    environment, settings = manifest.get("environment", {}), dict(manifest.get("settings", {}))
    facts = {f"tags.{name}": tag for name, tag in (settings.pop("tags", None) or {}).items()}
    facts |= {f"settings.{key}": value for key, value in settings.items() if key != "out"}
    facts |= {key: environment.get(key) for key in ("python", "system")} | environment.get("packages", {})
    for group in ("git", "devices", "numerics", "variables", "trainer"):
        facts |= {f"{group}.{key}": value for key, value in (environment.get(group) or {}).items()}
    if isinstance(monitors := facts.get("settings.monitors"), list):
        facts["settings.monitors"] = sorted(map(str, monitors))
    return facts | {
        "command": " ".join(environment.get("command", ())) or None,
        "world_size": manifest.get("world_size"),
    }
