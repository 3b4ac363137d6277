"""Runs that know their date: patterns, lists and windows."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.data import write_csv, write_day, write_photos
from support.runs import ids_by_split, settings_for
from tpuflow.components.resolve.occasion import occasion_of
from tpuflow.core.errors import InputError
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.artifacts import Occasion
from tpuflow.runs.dataset import Dataset
from tpuflow.runs.warnings import warnings_of

ORDERS = ("data.label=returned", "data.id=order")
DAYS = [datetime.date(2025, 12, 25) + datetime.timedelta(n) for n in range(12)]


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    for day in DAYS:
        write_day(folder, day, 30)
    return folder


def prepared(source, storage, date, *changes, run_id="one"):
    run = resolve(settings_for(source, storage, *changes), "train", run_id, date)
    return run, Dataset.read(prepare(run).dataset)


def days_in(run, dataset):
    return {
        split: sorted({it[:10] for it in ids}) for split, ids in ids_by_split(run, dataset).items()
    }


def every_day_in(run, dataset):
    return sorted({day for days in days_in(run, dataset).values() for day in days})


@pytest.mark.parametrize(
    ("pattern", "changes", "first", "last"),
    [
        ("dt={date}/", ["data.time=dt"], 4, 8),
        ("dt={date}/*.csv", [], 4, 8),
        ("dt={date-1d}", ["data.time=dt"], 3, 7),
        ("dt={date:%Y-%m}-*", ["data.time=dt"], 4, 8),
        ("", ["data.time=dt"], 4, 8),
    ],
)
def test_a_window_holds_its_days_and_reads_no_other(
    orders, tmp_path, pattern, changes, first, last, monkeypatch
):
    from tpuflow.core.storage.folder import Folder

    touched = []
    for name in ("open", "read"):
        real = getattr(Folder, name)
        monkeypatch.setattr(
            Folder, name, lambda s, uri, real=real: touched.append(uri) or real(s, uri)
        )
    found = prepared(
        f"{orders}/{pattern}", tmp_path, "2026-01-02", *ORDERS, "data.window_days=5", *changes
    )
    wanted = list(map(str, DAYS[first : last + 1]))
    assert every_day_in(*found) == wanted
    assert {uri.split("dt=")[1][:10] for uri in touched if uri.startswith(str(orders))} == set(
        wanted
    )
    assert not changes or days_in(*found)["test"] == wanted[-1:]


def seconds(moment):
    return moment.replace(tzinfo=datetime.UTC).timestamp()


@pytest.mark.parametrize(
    ("written", "zone"),
    [
        (lambda moment: moment, "Asia/Tokyo"),
        (lambda moment: f"{moment:%d.%m.%Y %H:%M}", "America/New_York"),
        (lambda moment: int(f"{moment:%Y%m%d}"), "UTC"),
        (lambda moment: int(f"{moment:%Y%m%d%H}"), "UTC"),
        (lambda moment: int(seconds(moment)) * 1000, "UTC"),
        (lambda moment: seconds(moment) - 9 * 3600, "Asia/Tokyo"),
        (
            lambda moment: f"{moment + datetime.timedelta(hours=5):%Y-%m-%dT%H:%M:%SZ}",
            "America/New_York",
        ),
    ],
)
def test_a_window_chooses_rows_however_their_time_is_written(tmp_path, written, zone):
    moments = [datetime.datetime(2025, 12, 25) + datetime.timedelta(hours=n) for n in range(288)]
    rows = [
        {"id": str(it), "at": written(it), "x": n % 7 + n / 999, "label": n % 2}
        for n, it in enumerate(moments)
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    changes = ("data.id=id", "data.time=at", "data.window_days=5", f"timezone={zone}")
    ids = ids_by_split(*prepared(tmp_path / "rows.parquet", tmp_path / "s", "2026-01-02", *changes))
    assert sorted(it for each in ids.values() for it in each) == list(map(str, moments[96:216]))
    assert max(ids["train"]) < min(ids["validation"]) and max(ids["validation"]) < min(ids["test"])


def test_without_a_window_no_later_row_is_read_and_later_dates_share_their_shards(tmp_path):
    rows = [
        {"id": f"{d}-{n}", "day": d, "x": n + d.day / 99, "label": n % 2}
        for d in DAYS
        for n in range(9)
    ]
    source, changes = write_csv(tmp_path / "a.csv", rows), ("data.id=id", "data.time=day")
    run, dataset = prepared(source, tmp_path / "s", "2026-01-02", *changes)
    assert every_day_in(run, dataset) == list(map(str, DAYS[:9]))
    assert "27 rows are after the run's date, and are left out" in warnings_of(run)
    one, other = (
        prepared(source, tmp_path / "s", d, *changes, run_id=d)[1]
        for d in ("2026-02-01", "2026-02-02")
    )
    assert one.splits == other.splits and not one.span and dataset.span


def test_a_window_of_text(tmp_path):
    rows = [
        {"id": f"{d}-{n}", "day": d, "text": f"On {d}, note {n}."} for d in DAYS for n in range(4)
    ]
    changes = (
        "model.name=decoder",
        "data.id=id",
        "data.time=day",
        "data.window_days=5",
        "data.length=32",
    )
    _, dataset = prepared(
        write_csv(tmp_path / "a.csv", rows), tmp_path / "s", "2026-01-02", *changes
    )
    assert sum(map(dataset.source_rows, dataset.splits)) == 20


def test_a_list_joins_its_places_once_each(orders, tmp_path):
    places = [
        f"{orders}/dt={DAYS[0]}",
        f"{orders}/dt=*-0[12]/*.csv",
        f"{orders}/dt={DAYS[7]}/part-0.csv",
    ]
    run, dataset = prepared("x", tmp_path, "", *ORDERS, f"data.source={places}")
    assert every_day_in(run, dataset) == [str(DAYS[n]) for n in (0, 7, 8)]
    assert sum(map(dataset.rows, dataset.splits)) == 90


def test_the_days_of_a_photo_source_are_no_classes(tmp_path):
    for day in DAYS[:2]:
        write_photos(tmp_path / f"{day:%Y/%m/%d}", 30, seed=day.day)
    _, dataset = prepared(
        tmp_path / "{date:%Y/%m/%d}", tmp_path / "s", str(DAYS[1]), "data.window_days=2"
    )
    assert dataset.preprocessing.classes == ("blue", "green", "red")


def test_missing_days_are_named(orders, tmp_path):
    run, _ = prepared(
        f"{orders}/dt={{date}}", tmp_path, "2026-01-07", *ORDERS, "data.window_days=5"
    )
    assert any("2 of the window's 5 places" in it and "2026-01-07" in it for it in warnings_of(run))


@pytest.mark.parametrize(
    ("pattern", "date", "changes", "said"),
    [
        ("dt={date}", "2027-01-01", [], "dt=2027-01-01 does not exist.*landed"),
        ("dt={date}", "2027-01-01", ["data.window_days=3"], "nothing from .*2026-12-30 to"),
        ("", "2027-01-01", ["data.window_days=3", "data.time=dt"], "no data from 2026-12-30 to"),
        ("", "", ["data.window_days=3"], "needs a column or partition"),
        ("", "", ["data.window_days=3", "data.time=age"], "no dates or Unix times"),
        ("dt={date+1d}", "", [], "no day after"),
        ("dt={date-1}", "", [], r"as \{date\} or"),
        ("", "01/02/2026", [], "is no date"),
        ("", "", ["timezone=Tokyo"], "not a time zone"),
        ("", "", ["data.source=[gs://a/x, gs://b/x]"], "one bucket"),
        ("", "", ["data.source=[tfds:a, tfds:b]"], "only files"),
    ],
)
def test_what_cannot_be_honoured_is_refused(orders, tmp_path, pattern, date, changes, said):
    with pytest.raises(InputError, match=said):
        prepared(f"{orders}/{pattern}", tmp_path, date, *ORDERS, *changes)


def test_a_run_keeps_its_date_when_it_is_resumed(orders, tmp_path):
    settings = settings_for(f"{orders}/dt={{date}}", tmp_path, *ORDERS, "timezone=Asia/Tokyo")
    evening = Occasion(time="2025-12-31T16:00:00+00:00")
    assert resolve(settings, "train", "one", "", evening).settings.data.source.endswith(
        "2026-01-01"
    )
    assert resolve(settings, "train", "one").date == datetime.date(2026, 1, 1)
    with pytest.raises(InputError, match="is for 2026-01-01"):
        resolve(settings, "train", "one", "2026-01-02")


def test_the_scheduled_time_comes_from_vertex_or_from_kubeflows_label():
    assert occasion_of("a", "2026-03-01T03:00:00.123456Z", {}).time.startswith("2026-03-01T03:00")
    labels = {"scheduledworkflows.kubeflow.org/workflowEpoch": "1772334000"}
    workflow = {"metadata": {"labels": labels, "creationTimestamp": "2026-03-02T00:00:00Z"}}
    found = occasion_of("a", "", workflow)
    assert found.time == "2026-03-01T03:00:00+00:00"


class Nightly:
    def parts(self, date):
        return {str(date): "1"}

    def rows(self, part):
        return ({"id": f"{part}-{n}", "x": n / 7, "label": n % 2} for n in range(60))


def test_a_source_of_ones_own_is_given_the_date(tmp_path):
    run, dataset = prepared(f"{__name__}:Nightly", tmp_path, "2026-01-02", "data.id=id")
    assert every_day_in(run, dataset) == ["2026-01-02"] and run.is_dated


@pytest.mark.parametrize(("date", "hours"), [("2025-11-03", 73), ("2026-03-09", 71)])
def test_a_window_has_whole_days_when_the_clocks_change(tmp_path, date, hours):
    end = datetime.datetime.fromisoformat(date).replace(tzinfo=datetime.UTC)
    moments = [end + datetime.timedelta(hours=n) for n in range(-100, 60)]
    rows = [
        {"id": it.isoformat(), "at": it, "x": n, "label": n % 2} for n, it in enumerate(moments)
    ]
    changes = ("data.id=id", "data.time=at", "data.window_days=3", "timezone=America/New_York")
    ids = ids_by_split(
        *prepared(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", date, *changes)
    )
    assert sum(map(len, ids.values())) == hours


def test_a_day_with_only_a_header_is_named(tmp_path):
    header = write_day(tmp_path / "orders", DAYS[0]).read_text().splitlines()[0]
    write_day(tmp_path / "orders", DAYS[1]).write_text(header)
    source, changes = f"{tmp_path}/orders/dt={{date}}", (*ORDERS, "data.window_days=2")
    _, dataset = prepared(source, tmp_path / "s", str(DAYS[1]), *changes)
    assert f"data.source: there is no row in dt={DAYS[1]}/part-0.csv" in dataset.card.warnings
