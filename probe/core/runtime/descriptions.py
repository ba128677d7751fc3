"""Makes the rows of the tables `tensors` and `modules`: one for each at first, and another whenever it changes."""

from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.schedule import Schedule
from trainprobe.core.schema.model import ModuleRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.core.source import Source


class TensorDescriptions:
    """Remembers the last row written for each tensor and module, so that only changes are written."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Forget what has been written, so that the next step describes every tensor and module again."""
        self.seen: tuple[object, ...] = ()  # the names, schedule and layouts that were last described
        self._tensor_rows: dict[tuple[int, str], TensorRow] = {}
        self._module_rows: dict[tuple[int, str], ModuleRow] = {}

    def describe(self, record: StepRecord, source: Source, keys: RowKeys, schedule: Schedule) -> None:
        """Add to the record a row for each selected tensor, and each module, that is new or has changed."""
        params, rows = keys.params, []
        for tensor, fqn, selected in zip(params.parameters, params.fqns, schedule.selected(keys), strict=False):
            if selected:
                row = TensorRow(source.label, record.step, **vars(fqn), **source.reader.layout(tensor))
                if self._tensor_rows.get((fqn.vpp_stage, fqn.name)) != row:
                    rows.append(row)
        modules = [row for row in source.model.module_rows() if self._module_rows.get(row[:2]) != row]
        record.tensors = [*(record.tensors or ()), *rows]
        record.rows.append((None, "modules", modules, "param"))
        self._module_rows.update({row[:2]: row for row in modules})
        self._tensor_rows.update({(row.vpp_stage, row.name): row for row in rows})
        self.seen = keys, schedule, record.fingerprint
