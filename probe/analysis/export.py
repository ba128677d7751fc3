"""A run in other formats. The large tables pass through in pieces."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from trainprobe.analysis import progress
from trainprobe.analysis.diagnosis import diagnose
from trainprobe.analysis.run import Run
from trainprobe.core.schema import SCHEMAS, with_rank
from trainprobe.exporters import msprobe_writer
from trainprobe.exporters.csv import CsvExporter
from trainprobe.exporters.files import RawFile

_STEP_KEYS = ["attempt", "rank", "optimizer", "step"]


def export(run: Run, kind: str, out: Path) -> list[str]:
    """Writes into the empty folder `out`. Returns a sentence for each thing that the format has no place for."""
    with progress.reading("exporting", run._count("stats") * (1 + (kind in ("csv", "parquet")))):
        return _FORMATS[kind](run, out)


def _pieces(run: Run, table: str, rank: int | None = None, attempt: int | None = None) -> Iterator[pa.Table]:
    empty = with_rank(SCHEMAS[table].empty_table(), 0)
    if table == "findings":
        pieces = iter([pa.Table.from_pylist(list(map(asdict, diagnose(run).findings)), empty.schema)])
    elif table == "steps":  # a row that could yet get logged values is there more than once
        rows = pa.concat_tables([empty, *run._scan(table, None, rank, attempt)])
        pieces = iter([rows.take(rows.select(_STEP_KEYS).to_pandas().drop_duplicates(keep="last").index.to_numpy(int))])
    else:
        pieces = run._scan(table, None, rank, attempt)
    return (piece for piece in pieces if piece.num_rows)


def _as_csv(run: Run, out: Path) -> list[str]:
    for table in SCHEMAS:
        exporter = CsvExporter(file := RawFile(out / f"{table}.csv"), None)
        try:
            for piece in _pieces(run, table):
                exporter.write(piece)
        finally:
            file.close() if file.size else file.discard()
    return []


def _as_parquet(run: Run, out: Path) -> list[str]:
    for table in SCHEMAS:
        pieces = _pieces(run, table)
        if (first := next(pieces, None)) is not None:
            with pq.ParquetWriter(out / f"{table}.parquet", first.schema, compression="zstd") as writer:
                writer.write_table(first)
                for piece in pieces:
                    writer.write_table(piece)
    return []


def _as_tensorboard(run: Run, out: Path) -> list[str]:
    from trainprobe.exporters import tensorboard

    line = run.history()
    for attempt, rank in sorted({(part.attempt, part.rank) for part in run._folder.parts()}):
        steps = line.steps(rank=rank, attempt=attempt).dropna(subset="time")
        times = dict(zip(steps["step"].tolist(), steps["time"].tolist(), strict=True))
        events = tensorboard.EventFile(out, attempt, rank, min(times.values(), default=None))
        try:
            for table in tensorboard.TABLES:
                for piece in _pieces(line, table, rank, attempt):
                    events.write({table: piece}, times)
        finally:
            events.close()
    return [
        f"{table} is not exported: only scalars are"
        for table in ("histograms", "units", "collectives")
        if run._count(table)
    ]


def _as_msprobe(run: Run, out: Path) -> list[str]:
    line, tensors, left_out = run.history(), run.tensors(), set[str]()
    started = time.strftime("%b%d_%H-%M-%S", time.localtime(run.manifest.get("started")))
    labels = list(dict.fromkeys(tensors["optimizer"])) or ["0"]
    for number, optimizer in enumerate(labels):
        for rank in sorted({part.rank for part in run._folder.parts()}):
            own = tensors[(tensors["rank"] == rank) & (tensors["optimizer"] == optimizer)]
            described = {(r["vpp_stage"], r["name"]): (r["shape"], r["dtype"]) for r in own.to_dict("records")}
            folder = out / f"optimizer{number}" if len(labels) > 1 else out
            for piece in line._scan("stats", rank=rank, optimizer=optimizer):
                left_out |= msprobe_writer.write_rows(
                    folder / f"{started}-rank{rank}-00000000", piece.to_pylist(), described
                )
    return [
        f"the layout holds only statistics of tensors{', and none of ' * bool(left_out)}{', '.join(sorted(left_out))}"
    ]


_FORMATS: dict[str, Callable[[Run, Path], list[str]]] = {
    "csv": _as_csv,
    "parquet": _as_parquet,
    "tensorboard": _as_tensorboard,
    "msprobe": _as_msprobe,
}
