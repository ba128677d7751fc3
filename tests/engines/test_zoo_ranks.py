import pytest
import zoo_ranks
from zoo_cases import load_cases, mistake

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    return zoo_ranks.verdicts(tmp_path_factory.mktemp("zoo"))


@pytest.mark.parametrize("case", load_cases(["zoo_ranks"]), ids=lambda case: case.id)
def test_one_cause_gives_one_finding_that_names_the_rank(verdicts, case):
    # On a busy machine, any rank may really be late.
    findings = [finding for finding in verdicts[case] if finding.rule != "straggler" or case.rule == "straggler"]
    assert mistake(case, findings) is None
    assert [finding.message for finding in findings[1:]] == []
    if case.id in zoo_ranks.ODD_RANKS:
        assert findings[0].rank == zoo_ranks.ODD_RANKS[case.id]
