"""Rows of the tables that only the deep monitors fill. Their fields are the columns after `step`."""

from typing import Any, NamedTuple


class Histogram(NamedTuple):
    vpp_stage: int
    name: str
    scope: str
    numel: int
    zeros: int
    nans: int
    infs: int
    first_exponent: int
    positive: Any
    negative: Any
    fp16_underflow: float | None
    fp16_overflow: float | None
    e4m3_underflow: float | None
    e4m3_overflow: float | None
    e5m2_underflow: float | None
    e5m2_overflow: float | None


class Spectrum(NamedTuple):
    vpp_stage: int
    name: str
    top_singular_value: float | None
    stable_rank: float | None


class Attention(NamedTuple):
    micro_step: int
    vpp_stage: int
    name: str
    call: int
    queries: int
    keys: int
    max_logit: float | None
    entropy: float | None


class Units(NamedTuple):
    vpp_stage: int
    name: str
    scope: str
    call: int
    item: str
    units: int
    silent: int
    dead: int


ROWS: dict[str, Any] = {"histograms": Histogram, "spectra": Spectrum, "attention": Attention, "units": Units}
