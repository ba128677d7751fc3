"""Queries of a stored run's tables. The rest of the analysis is built on these."""

from dataclasses import asdict

import pandas as pd
import pyarrow as pa

from trainprobe.analysis.lineage import Lineage
from trainprobe.analysis.scanner import Numbers, RunScanner, Texts
from trainprobe.core.errors import RunError, nearest
from trainprobe.core.schema.audits import OUTCOMES
from trainprobe.core.schema.table import STEP_KEYS
from trainprobe.core.schema.tables import TABLES
from trainprobe.exporters.store.liveness import ending_of

_GAP_COLUMNS = ["attempt", "rank", "optimizer", "first_step", "last_step", "name", "reason"]


class RunTables(RunScanner):
    """The queries that return a stored run's tables as pandas DataFrames. `Run` inherits them.

    Each query reads the folder as it is at that moment. Every filter is optional and takes one value or several.
    `steps`, `rank` and `attempt` take whole numbers, in a list or a range. Text filters, such as `name` and
    `optimizer`, are globs.
    """

    def stats(
        self,
        scope: Texts = None,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `stats`: a row for each tensor, scope and step, with statistics over all its elements.

        `scope` selects the kind of tensor, such as "grad" or "param_post", and `name` the parameter or module.
        """
        return self._frame("stats", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)

    def signals(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `signals`: a row for each parameter and step, with derived values such as the update
        ratio.
        """
        return self._frame("signals", steps, rank, attempt, name=name, optimizer=optimizer)

    def histograms(
        self,
        scope: Texts = None,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `histograms`: the distribution of the elements for each parameter, scope and step."""
        return self._frame("histograms", steps, rank, attempt, scope=scope, name=name, optimizer=optimizer)

    def spectra(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `spectra`: the top singular value and stable rank of each weight matrix in each step."""
        return self._frame("spectra", steps, rank, attempt, name=name, optimizer=optimizer)

    def attention(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `attention`: a row for each attention that was computed, named after the module around
        it.
        """
        return self._frame("attention", steps, rank, attempt, name=name, optimizer=optimizer)

    def units(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `units`: a row for each result of an activation function and step, with its dead units."""
        return self._frame("units", steps, rank, attempt, name=name, optimizer=optimizer)

    def slices(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `slices`: a row for each expert or head of a fused tensor, and scope."""
        return self._frame("slices", steps, rank, attempt, name=name, optimizer=optimizer)

    def routers(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `routers`: a row for each call of a mixture-of-experts router."""
        return self._frame("routers", steps, rank, attempt, name=name, optimizer=optimizer)

    def buffers(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `buffers`: statistics of buffers, such as BatchNorm's running mean, after each step."""
        return self._frame("buffers", steps, rank, attempt, name=name, optimizer=optimizer)

    def modules(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `modules`: each module's class and settings."""
        return self._frame("modules", steps, rank, attempt, name=name, optimizer=optimizer)

    def ops(
        self,
        name: Texts = None,
        steps: Numbers = None,
        *,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `ops`: a row for each tensor that goes into or comes out of an operation."""
        return self._frame("ops", steps, rank, attempt, name=name, optimizer=optimizer)

    def table(
        self, name: str, /, steps: Numbers = None, *, rank: Numbers = None, attempt: Numbers = None, **texts: Texts
    ) -> pd.DataFrame:
        """Return any table by its name. Each further keyword names a text column, and gives globs for it.

        Raises `RunError` if there is no such table or column.
        """
        if name not in TABLES:
            raise RunError(f"there is no table {name!r}. {nearest(name, TABLES)}")
        columns = [column.name for column in TABLES[name].columns.values() if column.type == pa.string()]
        for key in texts.keys() - columns:
            raise RunError(f"the table {name!r} has no column of text {key!r}. {nearest(key, columns)}")
        return self._frame(name, steps, rank, attempt, **texts)

    def steps(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `steps`: a row for each optimizer and step, with loss, learning rate and logged values."""
        return self._frame("steps", steps, rank, attempt, optimizer=optimizer)

    def collectives(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `collectives`: a row for each collective call, such as an all-reduce, in the order made."""
        return self._frame("collectives", steps, rank, attempt, optimizer=optimizer)

    def batches(
        self,
        steps: Numbers = None,
        *,
        field: Texts = None,
        phase: Texts = None,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return the table `batches`: a row for each tensor that the model was given, in each call.

        `field` selects inputs by name, and `phase` the kind of call, such as "training" or "validation".
        """
        return self._frame("batches", steps, rank, attempt, field=field, phase=phase, optimizer=optimizer)

    def losses(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `losses`: a row for each optimizer and backward pass, on the loss that was sent backward."""
        return self._frame("losses", steps, rank, attempt, optimizer=optimizer)

    def terms(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `terms`: a row for each term of the loss, in each backward pass in which it was examined."""
        return self._frame("terms", steps, rank, attempt, optimizer=optimizer)

    def tokens(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `tokens`: a row of token counts for each training call of a model that takes tokens."""
        return self._frame("tokens", steps, rank, attempt, optimizer=optimizer)

    def copies(
        self, steps: Numbers = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `copies`: how each copy of the weights, such as an EMA, compares with the model."""
        return self._frame("copies", steps, rank, attempt, optimizer=optimizer)

    def audits(
        self,
        steps: Numbers = None,
        *,
        parts: bool = False,
        optimizer: Texts = None,
        rank: Numbers = None,
        attempt: Numbers = None,
    ) -> pd.DataFrame:
        """Return a row for each audit experiment that was run or left out, with its outcome and reason.

        An experiment with several parts has failed if any part failed, and otherwise passed if any part passed. With
        `parts`, each part has its own row.
        """
        rows = self._frame("audits", steps, rank, attempt, optimizer=optimizer)
        if parts or rows.empty:
            return rows if parts else rows.drop(columns="part")
        keys = [*STEP_KEYS, "experiment"]
        has_several = rows.duplicated(keys, keep=False)
        rows["reason"] = rows["reason"].mask(
            has_several, rows["part"] + " (" + rows["outcome"] + "): " + rows["reason"] + "."
        )
        rows = rows.sort_values("outcome", key=lambda outcomes: outcomes.map(OUTCOMES.index), kind="stable")
        return rows.groupby(keys, as_index=False).agg({"outcome": "first", "reason": " ".join})

    def tensors(
        self, name: Texts = None, *, optimizer: Texts = None, rank: Numbers = None, attempt: Numbers = None
    ) -> pd.DataFrame:
        """Return the table `tensors`, which describes each parameter: its shape, dtype, and whether it is trainable.

        A parameter has another row from each `step` at which its description changes.
        """
        return self._frame("tensors", None, rank, attempt, name=name, optimizer=optimizer)

    def gaps(self) -> pd.DataFrame:
        """Return a row for each range of steps, or single tensor, that was due but is missing from the record.

        The columns are `attempt`, `rank`, `optimizer`, `first_step`, `last_step`, `name` and `reason`.
        """
        manifests = self._folder.manifests()
        noted_gaps = [
            (manifest["attempt"], manifest["rank"], gap) for manifest in manifests for gap in manifest["gaps"]
        ]
        all_gaps = [*noted_gaps, *Lineage(self._folder).gaps()]
        rows = [{"attempt": attempt, "rank": rank, **asdict(gap)} for attempt, rank, gap in all_gaps]
        return pd.DataFrame(rows, columns=_GAP_COLUMNS)

    def attempts(self) -> pd.DataFrame:
        """Return a row for each rank of each attempt, that is, of each start of recording into this folder.

        A row has the `world_size`, the time `started`, the `settings`, the `changes` made to them while it ran, and the
        `environment`. `finished` says whether its files are complete, and `ending` is "finished", "running",
        "exception", "signal" or "killed".
        """
        columns = [
            "attempt",
            "rank",
            "world_size",
            "started",
            "finished",
            "settings",
            "environment",
            "changes",
            "ending",
        ]
        manifests = (
            {"changes": [], **manifest, "ending": ending_of(self.path, manifest)}
            for manifest in self._folder.manifests()
        )
        return pd.DataFrame([[manifest.get(column) for column in columns] for manifest in manifests], columns=columns)
