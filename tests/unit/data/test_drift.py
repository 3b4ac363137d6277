import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from tpuflow.data.drift.comparing import shifts_in
from tpuflow.data.drift.profiling import statistics_of
from tpuflow.data.drift.sampling import Columns

ROWS = 3000
DRAWS = {
    "normal": lambda random, n: random.normal(50, 10, n),
    "centred": lambda random, n: random.normal(0, 1, n),
    "skewed": lambda random, n: random.lognormal(3, 1.2, n),
    "counts": lambda random, n: random.poisson(3, n) * 1.0,
    "mostly zero": lambda random, n: random.exponential(20, n) * (random.random(n) < 0.2),
    "flag": lambda random, n: (random.random(n) < 0.3) * 1.0,
}


def compared(then, now, name="x", times=None):
    def columns(values, times=None):
        if isinstance(values, list):
            return Columns({}, {name: pa.array(values, pa.string())}, times)
        return Columns({name: values}, {}, times)

    return next(shifts_in(columns(now), statistics_of(columns(then, times)), "here"), None)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_the_same_distribution_is_quiet_and_a_hundredfold_one_is_gross(draw):
    random = np.random.default_rng(0)
    then = draw(random, ROWS)
    assert not any(compared(then, draw(random, rows)) for rows in (1, 5, 30, 300, 3000) * 20)
    assert compared(then, 100 * draw(random, 200)).is_gross
    one_day = np.concatenate([draw(random, 2900), 100 * draw(random, 200), draw(random, 2900)])
    assert compared(then, one_day).is_gross


def test_a_mild_shift_has_the_kolmogorov_smirnov_distance():
    random = np.random.default_rng(0)
    then, now = random.normal(50, 10, ROWS), random.normal(58, 10, ROWS)
    shift = compared(then, now)
    assert not shift.is_gross
    assert shift.measure == pytest.approx(stats.ks_2samp(then, now).statistic, abs=0.01)


def test_cents_for_dollars_are_gross_and_scattered_outliers_are_not():
    random = np.random.default_rng(0)
    then, now = random.normal(50, 10, (2, ROWS))
    assert compared(then, now / 100).is_gross
    assert not compared(then, now * np.where(random.random(ROWS) < 0.2, 100, 1)).is_gross
    then[0] = 999_999
    assert compared(then, now * 100).is_gross
    assert compared(then, now * np.nan).is_gross


def test_categories():
    random = np.random.default_rng(0)
    then, now = (
        random.choice(list("abcd"), ROWS, p=p).tolist() for p in (None, [0.55, 0.15, 0.15, 0.15])
    )
    assert not compared(then, then[:200])
    shift = compared(then, now)
    assert not shift.is_gross and shift.measure == pytest.approx(
        (now.count("a") - then.count("a")) / ROWS, abs=1e-3
    )
    assert compared(then, [it.upper() for it in now]).is_gross
    visitors = [str(n) for n in random.integers(10**4, size=2 * ROWS)]
    assert not compared(visitors[:ROWS], visitors[ROWS:])


def test_what_moves_with_the_calendar_is_exempt():
    random, days = np.random.default_rng(0), np.repeat(np.arange(10.0), ROWS // 10)
    times, later = 1.7e9 + 86_400 * days, np.full(200, 900.0)
    assert not compared(days + random.normal(size=ROWS), later, times=times)
    assert not compared(np.arange(ROWS) * 0.01, later)
    assert not compared(random.permutation(times), 1.7e9 + 86_400 * later)
    assert not compared(random.normal(size=10)[days.astype(int)], later, times=times)
    assert not compared([f"v{day // 4}" for day in days], ["v9"] * 200, times=times)
    assert not compared(random.permutation(days), later, "order_month")
    assert compared(random.permutation(days), later, "orders_per_month").is_gross
