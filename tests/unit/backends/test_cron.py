import datetime
import itertools
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim
from hypothesis import given, settings
from hypothesis import strategies as st

from tpuflow.backends import cron
from tpuflow.core.errors import InputError

NOW = datetime.datetime(2027, 1, 15, 12, tzinfo=datetime.UTC)
UTC = ZoneInfo("UTC")


def moments(text, zone, count=150):
    return [m.timestamp() for m in itertools.islice(CronSim(text, NOW.astimezone(zone)), count)]


@settings(max_examples=120)
@given(
    st.tuples(
        st.sampled_from(["0", "45", "10,50", "*/20"]),
        st.sampled_from(["0", "3", "23", "*/6", "8-18", "*"]),
        st.sampled_from(["*", "*", "1", "15", "28", "2-5", "1-31"]),
        st.sampled_from(["*", "*", "jan,JUL"]),
        st.sampled_from(["*", "*", "7", "mon-fri"]),
    ).map(" ".join),
    st.sampled_from(["UTC", "Asia/Tokyo", "Asia/Kathmandu", "Pacific/Honolulu"]),
)
def test_a_converted_cron_fires_at_the_same_moments(text, zone):
    try:
        converted = cron.convert(cron.parse(text, zone), UTC, NOW)
    except InputError as refusal:
        assert zone != "UTC"
        offered = str(refusal).split("--cron '")[1].partition("'")[0]
        assert moments(offered, UTC, 1)
    else:
        assert moments(str(converted), UTC) == moments(text, ZoneInfo(zone))


@pytest.mark.parametrize(
    ("text", "zone", "cluster", "expected"),
    [
        ("0 3 * * mon", "Asia/Tokyo", "UTC", "0 18 * * 0"),
        ("0 3 15 * *", "Asia/Tokyo", "UTC", "0 18 14 * *"),
        ("*/30 * * * *", "Europe/Berlin", "UTC", "0,30 * * * *"),
        ("0 9 * * *", "Europe/Berlin", "Europe/London", "0 8 * * *"),
        ("@weekly", "America/New_York", "America/New_York", "0 0 * * 0"),
    ],
)
def test_what_can_be_converted_is(text, zone, cluster, expected):
    assert str(cron.convert(cron.parse(text, zone), ZoneInfo(cluster), NOW)) == expected


@pytest.mark.parametrize(
    ("text", "zone", "message"),
    [
        ("0 3 * * *", "Europe/Berlin", r"'0 2 \* \* \*' --timezone UTC.*change on 2027-03-28"),
        ("0 3 1 * *", "Asia/Tokyo", "not fire at quite the same moments"),
        ("0 0 3 * * *", "UTC", "five fields"),
        ("61 3 * * *", "UTC", "minute"),
        ("0 3 L * *", "UTC", "platforms lack"),
        ("0 3 30 2 *", "UTC", "--cron"),
        ("0 3 */2 * mon", "UTC", "platforms differ"),
        ("0 3 * * *", "Europe/Berln", "Did you mean 'Europe/Berlin'"),
    ],
)
def test_what_cannot_is_refused(text, zone, message):
    with pytest.raises(InputError, match=message):
        cron.convert(cron.parse(text, zone), UTC, NOW)


def test_an_hour_that_the_clocks_skip_is_noticed():
    assert cron.parse("30 2 * * *", "America/New_York").meets_a_clock_change(NOW)
    assert not cron.parse("30 4 * * *", "America/New_York").meets_a_clock_change(NOW)
