"""The built-in exporters, and turning the setting `format` into exporters."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from trainprobe.core.checks import one_of
from trainprobe.exporters.archive import ArchiveExporter
from trainprobe.exporters.base import Exporter
from trainprobe.exporters.csv import CsvExporter
from trainprobe.exporters.mlflow import MlflowExporter
from trainprobe.exporters.parquet import ParquetExporter
from trainprobe.exporters.tensorboard import TensorBoardExporter
from trainprobe.exporters.tracker import Tracker
from trainprobe.exporters.wandb import WandbExporter

_BUILT_IN = ParquetExporter, CsvExporter, TensorBoardExporter, WandbExporter, MlflowExporter
EXPORTERS: dict[str, type[Exporter]] = {exporter_class.kind: exporter_class for exporter_class in _BUILT_IN}
ARCHIVES = {
    name: exporter_class for name, exporter_class in EXPORTERS.items() if issubclass(exporter_class, ArchiveExporter)
}


def check_formats(formats: Iterable[Any]) -> None:
    """Raise ValueError unless each entry of `format` is an available built-in name or a user's usable exporter."""
    for entry in formats:
        if not isinstance(entry, Exporter):
            if issubclass(EXPORTERS[one_of(EXPORTERS)(entry)], Tracker) and find_spec(entry) is None:
                raise ValueError(f"{entry!r} needs the package of that name, which is not installed")
        elif type(entry).write is Exporter.write:
            raise ValueError(f"{type(entry).__name__} has no method write(table, rows)")
        elif type(entry) in EXPORTERS.values():
            raise ValueError(f"give a built-in format by its name, {entry.kind!r}")
        elif entry.kind in EXPORTERS:
            raise ValueError(f"{entry.kind!r} is a built-in format; give {type(entry).__name__} another `kind`")


def archives(formats: Iterable[Any]) -> list[type[ArchiveExporter]]:
    """Return the classes of the Parquet and CSV exporters that `format` names, or Parquet's if it names neither."""
    return [ARCHIVES[name] for name in formats if isinstance(name, str) and name in ARCHIVES] or [ParquetExporter]


def other_exporters(formats: Iterable[Any]) -> list[Exporter]:
    """Return an exporter object for each entry of `format` other than Parquet and CSV."""
    exporters = (EXPORTERS[entry]() if isinstance(entry, str) else entry for entry in formats)
    return [exporter for exporter in exporters if not isinstance(exporter, ArchiveExporter)]
