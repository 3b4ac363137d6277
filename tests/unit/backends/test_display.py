from tpuflow.backends.display import describe
from tpuflow.planner.text import amount
from tpuflow.runs.summary import Summary


def described(**rows):
    return describe(Summary(run_id="a", pipeline="predict", steps={}, rows=rows, predictions="/p"))


def test_bad_rows_are_among_those_predicted_and_an_empty_folder_is_not_named():
    assert "21, of which 1 could not be read" in described(predict=21, rejected=1)
    assert "/p" in described(predict=21, rejected=0)
    assert "/p" not in described(predict=0, rejected=0)


def test_amounts_have_no_exponent():
    shown = list(map(amount, (0, 4.51e-5, 0.256, 99.96, 12345.6)))
    assert shown == ["0", "0.000045", "0.26", "100", "12,346"]
