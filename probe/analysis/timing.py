"""A run's throughput, and where the time of its steps goes."""

from dataclasses import dataclass

import pandas as pd


@dataclass(frozen=True)
class Timing:
    """A run's mean step time and throughput. `shares` has the fraction of a step's host time that each phase takes."""

    step_s: float
    samples_per_s: float | None
    tokens_per_s: float | None
    shares: dict[str, float]
    device_s: float | None

    def __str__(self) -> str:
        rates = {"tokens": self.tokens_per_s, "samples": self.samples_per_s, "steps": 1 / self.step_s}
        throughput = ", ".join(f"{rate:,.{0 if rate >= 100 else 2}f} {unit}/s" for unit, rate in rates.items() if rate)
        parts = ", ".join(f"{share:.0%} {name}" for name, share in self.shares.items())
        on_device = "" if self.device_s is None else f"; its passes take {1000 * self.device_s:,.1f} ms on the device"
        return f"{throughput}. A step takes {1000 * self.step_s:,.1f} ms{f': {parts}' * bool(parts)}{on_device}"


def timing_of(steps: pd.DataFrame) -> Timing | None:
    """Return the throughput over one optimizer's steps on one rank, or None if none was timed.

    The first step of each attempt includes the start-up, and is left out.
    """
    rows = steps[steps.duplicated("attempt") & (steps["monitors"].str.len() > 0) & (steps["duration_s"] > 0)]
    if rows.empty:
        return None
    duration = rows["duration_s"].astype(float)

    def per_second(column: str) -> float | None:
        """Return a column's total divided by the duration of the steps that have it, or None if none has."""
        known = rows[column].notna()
        return float(rows.loc[known, column].sum() / duration[known].sum()) if known.any() else None

    waiting, computing = per_second("data_wait_s"), per_second("compute_s")
    shares = {} if waiting is None else {"waiting for data": waiting}
    if computing is not None:
        compute_label = "until the last gradient" if waiting is None else "passes and the loop's own work"
        shares |= {compute_label: max(computing - (waiting or 0.0), 0.0), "reduction and update": 1 - computing}
    on_device = float(rows["device_s"].dropna().median()) if rows["device_s"].notna().any() else None
    return Timing(float(duration.mean()), per_second("samples"), per_second("tokens"), shares, on_device)
