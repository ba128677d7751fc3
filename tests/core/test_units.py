"""The parts of the core that need no framework."""

import numpy as np
import pyarrow as pa
import pytest

from trainprobe import Monitor, RecordingError, RecordingWarning
from trainprobe.core.config.settings import Settings
from trainprobe.core.lazy import Backlog
from trainprobe.core.monitors.base import selection_of
from trainprobe.core.monitors.registry import MONITORS
from trainprobe.core.parameters import ParameterList, QualifiedName
from trainprobe.core.plan.names import RowKeys
from trainprobe.core.runtime.failures import FailurePolicy
from trainprobe.core.runtime.schedule import MonitorFactory, Schedule
from trainprobe.core.schema.arrow import Encoder
from trainprobe.core.schema.batch import Vocabulary
from trainprobe.core.schema.steps import OpenRow, StepRow
from trainprobe.core.schema.tables import SCHEMAS, conform
from trainprobe.core.selection import Selection
from trainprobe.core.unseen import Count, between


def test_a_selection():
    selection = Selection(("*.mlp.*", "a[0]"), ("*.bias",), start=2, stop=9, every=3)
    assert [step for step in range(12) if selection.records(step)] == [2, 5, 8]
    names = ["x.mlp.weight", "x.mlp.bias", "x.attn.weight", "a[0]"]
    assert [selection.selects(QualifiedName(name)) for name in names] == [True, False, False, True]
    assert selection.selects(QualifiedName("head", aliases=("x.mlp.tied",)))
    assert selection.selects_module("x.mlp", ["x.mlp.weight", "x.mlp.bias"])
    assert not selection._replace(focus=("y.",)).selects(QualifiedName("x.mlp.weight"))


def test_a_monitors_keywords_win_over_its_attributes_and_those_over_the_shared_ones():
    class Own(Monitor):
        every, include = 5, "a"

    assert selection_of(Own(every=7), Selection(("b",), ("c",), 1)) == Selection(("a",), ("c",), 1, None, 7)


def test_escalation_adds_monitors_at_every_step_and_leaves_a_monitors_own_schedule():
    given = {
        "monitors": ["grad", type("Monitor", (Monitor,), {"after_step": print})(every=4)],
        "every": 10,
        "escalate": {"monitors": "spectral"},
    }
    settings, factory = Settings.of(given), MonitorFactory(MONITORS)

    def due(schedule, step):
        return list(schedule.due(step).kinds)

    calm, escalated = Schedule(settings, factory), Schedule(settings, factory, ("blocks.1.",))
    assert (due(calm, 3), due(calm, 4), due(calm, None)) == ([], ["Monitor"], ["grad", "Monitor"])
    assert (due(escalated, 3), escalated.selection_of("spectral").focus) == (["grad", "spectral"], ("blocks.1.",))
    assert calm.basis == escalated.basis


def test_numbers_as_people_give_them():
    settings = Settings.of({"every": np.int64(3), "stop": 1e3, "ranks": range(0, 4, 2), "exact": np.True_})
    assert (settings.every, settings.stop, settings.ranks, settings.exact) == (3, 1000, (0, 2), True)


def test_repeated_and_new_names_get_places_of_their_own():
    keys = RowKeys(ParameterList([0, 1], [QualifiedName("w"), QualifiedName("w", 1)]), Vocabulary())
    assert [keys.place_of(name) for name in ("w (stage 1)", "total", "w", "total")] == [1, 2, 0, 2]
    assert keys.codes(np.arange(3)).tolist() == [[0, 1, 0], [0, 0, 1]]
    assert keys.selected(Selection(exclude=("t*",))).tolist() == [True, True, False]


def test_a_row_is_filled_in_and_stored_by_its_declaration():
    row = OpenRow()
    row.log({"loss": 1.0, "a": 1.0})
    row.open(StepRow("d", 7, loss=9.0))
    before = row.row
    row.set(grad_norm=2.0), row.log({"a": 3.0})
    table = Encoder(Vocabulary(), 4).rows("steps", [row.row])
    assert (before.grad_norm, table.schema) == (None, SCHEMAS["steps"])
    stored = table.select(["attempt", "step", "loss", "grad_norm", "logged"]).to_pylist()
    assert stored == [{"attempt": 4, "step": 7, "loss": 1.0, "grad_norm": 2.0, "logged": [("a", 3.0)]}]


def test_a_column_that_a_file_lacks_is_null():
    table = conform(pa.table({"attempt": [0], "optimizer": ["0"], "step": [1]}), "steps")
    assert (table.schema, table["custom_scopes"].null_count) == (SCHEMAS["steps"], 1)


def test_the_policy_warns_once_for_a_topic_or_raises():
    policy = FailurePolicy(strict=False)
    with pytest.warns(RecordingWarning) as caught:
        policy.report("a", "one"), policy.report("a", "two"), policy.report("b", "three")
    assert [str(one.message) for one in caught] == ["one", "three"]
    with pytest.raises(RecordingError, match="KeyError"):
        FailurePolicy(strict=True).report("a", "one", KeyError())


def test_the_backlog_keeps_its_order_behind_a_transfer():
    class Transfer:
        size, arrived = 1, False

        def done(self):
            return self.arrived

        def result(self):
            self.arrived = True

    backlog, ran = Backlog(), []
    for number, transfers in enumerate([[], [Transfer()], []]):
        backlog.add(lambda number=number: ran.append(number), transfers)
    backlog.run()
    assert ran == [0]
    backlog.run(wait=True)
    assert ran == [0, 1, 2]


def test_a_count_means_unseen_steps_only_if_state_and_weights_say_so():
    state = object()
    assert between(Count([2], [state]), Count([5], [state])) == between(Count([None], [None]), Count([3], [state])) == 3
    assert between(Count([2], [state]), Count([5], [object()])) == between(Count([2], (), 7), Count([5], (), 7)) == 0
    assert between(Count([2]), Count([lambda: 4]))() == 2
