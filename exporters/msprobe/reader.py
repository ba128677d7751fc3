"""Parses one of msprobe's CSV files into rows of `stats`, even if a spreadsheet program has saved it again."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainprobe.core.errors import RunError
from trainprobe.core.schema.tables import SCHEMAS
from trainprobe.core.text import TextError, decode
from trainprobe.exporters.csv import unmark
from trainprobe.exporters.msprobe.layout import READ_BEFORE_THE_STEP, SCOPES, SIDES, File
from trainprobe.exporters.store.csv_reader import cells_of, parser_of

ROOT = "(model)"  # msprobe leaves the outermost module's name empty
_STAT_COLUMNS = ("min", "max", "mean", "norm", "nans", "zeros")
_ACTIVATION = re.compile(r"(.*)\.((?:grad_)?(?:input|output))(?:[._](\w+))?")
Row = dict[str, Any]


def read(file: File) -> list[Row]:
    """Return the file's lines as rows of `stats`, plus `shape` and `dtype`. Raise RunError if it cannot be read."""
    try:
        return list(_parse_rows(file))
    except (OSError, ValueError) as error:
        raise RunError(f"{file.path}{',' if isinstance(error, TextError) else ':'} {error}") from None


def _parse_rows(file: File) -> Iterator[Row]:
    """Yield a row of `stats` for each data line of the file. Raise TextError for a malformed header or line."""
    name_column = "name" if file.version == 1 else "module_name"
    line, separator, header, lines = cells_of(decode(file.path.read_bytes()), {"step", name_column})
    if not set(header) & set(_STAT_COLUMNS) or (file.version == 2 and "scope" not in header):
        raise TextError(line, f"it has no column scope, or none of {', '.join(_STAT_COLUMNS)}")
    parse_int, parse_float = (parser_of(SCHEMAS["stats"].field(key).type, separator) for key in ("step", "norm"))
    parsers = dict.fromkeys(_STAT_COLUMNS, parse_float) | dict.fromkeys(["step", "vpp_stage", "micro_step"], parse_int)
    occurrences: Counter[tuple[Any, ...]] = Counter()
    for line, cells, _ in lines:
        # msprobe repeats the header when it appends to a file.
        if [cell.strip().lower() for cell in cells[: len(header)]] == header:
            continue
        if len(cells) < len(list(filter(None, header))) or any(cell.strip() for cell in cells[len(header) :]):
            raise TextError(line, f"{len(cells)} values for {len(header)} columns")
        fields: Row = dict(zip(header, cells, strict=False))
        for key in parsers.keys() & fields.keys():
            try:
                fields[key] = parsers[key](fields[key])
            except (ValueError, OverflowError) as error:
                raise TextError(line, f"{fields[key][:40]!r} is not a value for {key!r}: {error}") from None
        if fields["step"] is None or fields["step"] < 0:
            raise TextError(line, "it has no step")
        if fields.get("dtype", "").strip() == "nan":  # there was no tensor, as for the gradient of the model's input
            continue
        row = _key_columns(file, unmark(fields[name_column].strip()), fields, line) | _value_columns(fields)
        row_key = tuple(row[key] for key in ("step", "vpp_stage", "name", "scope", "item", "micro_step"))
        if row["item"] is not None or row["micro_step"] is not None:
            # Version 2 does not number its micro-steps, nor version 1 the calls within one, so repeats are counted.
            row |= (
                {"micro_step": occurrences[row_key], "call": 0}
                if row["micro_step"] is None
                else {"call": occurrences[row_key]}
            )
            occurrences[row_key] += 1
        if row["step"] >= 0:
            yield row


def _key_columns(file: File, name: str, fields: Row, line: int) -> Row:
    """Return the columns that say which tensor a CSV line is about: step, pipeline stage, name, scope and so on."""
    stage, micro_step, item, step = max(fields.get("vpp_stage") or 0, 0), None, None, fields["step"]
    if file.kind in ("module", "actv", "actv_grad"):
        if (match := _ACTIVATION.fullmatch(name)) is None:
            raise TextError(line, f"{name!r} is not the input or output of a module")
        name, scope, item = match[1] or ROOT, SIDES.get((file.kind, match[2]), match[2]), match[3] or "0"
        micro_step = fields.get("micro_step")
    else:
        msprobe_scope = file.kind if file.version == 1 else fields["scope"].strip().lower()
        if not re.fullmatch(r"[\w.]+", scope := SCOPES.get(msprobe_scope, msprobe_scope), re.ASCII):
            raise TextError(line, f"{msprobe_scope[:40]!r} is not a scope")
        name = name.removesuffix(f".{msprobe_scope}") if file.kind == "optimizer" else name
        step -= file.version == 1 and scope in READ_BEFORE_THE_STEP
        # msprobe gives the gradient accumulated so far, so the scope is not `local_grad`.
        if scope == "grad_unreduced" and fields.get("micro_step") is not None:
            micro_step = max(fields["micro_step"] - (file.version == 2), 0)
    if file.version == 2 and (stage_match := re.fullmatch(r"(\d+):(.*)", name)):
        stage, name = int(stage_match[1]), stage_match[2] or ROOT
    return {
        "step": step,
        "vpp_stage": stage,
        "name": name,
        "scope": scope,
        "item": item,
        "micro_step": micro_step,
        "call": None,
    }


def _value_columns(fields: Row) -> Row:
    """Convert a CSV line's statistics, shape and dtype into trainprobe's columns.

    msprobe computes over all elements, not only the finite ones. One NaN makes its statistics NaN, so they show only
    that there is one.
    """
    shape = [int(size) for size in re.findall(r"\d+", fields["shape"])] if fields.get("shape", "").strip() else None
    numel = None if shape is None else math.prod(shape)
    values = {key: fields.get(key) for key in _STAT_COLUMNS[:4]}
    present_values = [value for value in values.values() if value is not None]
    has_inf, has_nan = any(map(math.isinf, present_values)), any(map(math.isnan, present_values))
    nans = (
        fields["nans"]
        if math.isfinite(fields.get("nans") or math.nan) or fields.get("nans") == 0
        else has_nan and not has_inf
    )
    zero_fraction = fields.get("zeros")
    return {
        **{
            key: value if value is not None and math.isfinite(value) and not nans else None
            for key, value in values.items()
        },
        "numel": numel,
        "nans": int(nans),
        "infs": int(has_inf or (has_nan and not nans)),
        "zeros": None
        if numel is None or zero_fraction is None or not 0 <= zero_fraction <= 1
        else round(zero_fraction * numel),
        "shape": shape,
        "dtype": fields.get("dtype", "").strip().rpartition(".")[2].lower() or None,
    }
