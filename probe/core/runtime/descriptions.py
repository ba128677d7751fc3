"""The rows of `tensors` and `modules`: one for each at first, and another whenever it is found changed."""

from trainprobe.core.plan.names import RowKeys
from trainprobe.core.plan.record import StepRecord
from trainprobe.core.runtime.schedule import Schedule
from trainprobe.core.schema.model import ModuleRow
from trainprobe.core.schema.tensors import TensorRow
from trainprobe.core.source import Source


class TensorDescriptions:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Describe every tensor again at the next step."""
        self.seen: tuple[object, ...] = ()  # the names, schedule and layouts that were last described
        self._known: dict[tuple[int, str], TensorRow] = {}
        self._modules: dict[tuple[int, str], ModuleRow] = {}

    def describe(self, record: StepRecord, source: Source, keys: RowKeys, schedule: Schedule) -> None:
        """Give the record a row for each tensor and module that is not as it was."""
        params, rows = keys.params, []
        for tensor, fqn, selected in zip(params.parameters, params.fqns, schedule.selected(keys), strict=False):
            if selected:
                row = TensorRow(source.label, record.step, **vars(fqn), **source.reader.layout(tensor))
                if self._known.get((fqn.vpp_stage, fqn.name)) != row:
                    rows.append(row)
        modules = [row for row in source.model.module_rows() if self._modules.get(row[:2]) != row]
        record.tensors = [*(record.tensors or ()), *rows]
        record.rows.append((None, "modules", modules, "param"))
        self._modules.update({row[:2]: row for row in modules})
        self._known.update({(row.vpp_stage, row.name): row for row in rows})
        self.seen = keys, schedule, record.fingerprint
