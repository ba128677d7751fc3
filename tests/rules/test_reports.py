"""One public report for each rule on the data and the loss, with its mended twin. `make zoo` runs them all."""

import pytest
from zoo_reports import load_reports

FIRST_OF_EACH = {one.rules: one for one in reversed(load_reports(with_mindspore=False)) if one.rules}


@pytest.mark.parametrize("report", FIRST_OF_EACH.values(), ids=lambda report: report.id)
@pytest.mark.slow
def test_the_cause_is_named_and_not_in_the_twin(report):
    assert report.is_named(report.findings(faulty=True))
    assert not {finding.rule for finding in report.findings(faulty=False)} & set(report.rules)
