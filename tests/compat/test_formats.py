"""What each release has stored still opens. Never write an old sample again: add a new one."""

import json
import re
import shutil

import pyarrow.parquet as pq
import pytest

import tpuflow
from support.command import ROOT
from support.runs import whole_run
from support.samples import ADAPTED, MODELS, SAMPLES, manifest_kinds, settings_of, stored_manifests
from tpuflow.core import user_code
from tpuflow.core.layout import Layout
from tpuflow.inference import ledger
from tpuflow.preflight.resolution import resolve
from tpuflow.runs import listing
from tpuflow.runs.registry import open_model

RELEASES = sorted(SAMPLES.iterdir())
every_release = pytest.mark.parametrize("sample", RELEASES, ids=lambda path: path.name)


def documented(heading):
    section = (
        (ROOT / "docs/formats.md").read_text().partition(f"## {heading}\n")[2].split("\n## ")[0]
    )
    rows = re.findall(r"^\| ((?:`\w+`,? ?)+)\| (\d+) \|", section, re.MULTILINE)
    return {f"tpuflow.{name}": int(v) for names, v in rows for name in re.findall(r"\w+", names)}


def test_every_format_is_documented_and_every_lasting_one_has_a_sample():
    versions = {name: kind.FORMAT_VERSION for name, kind in manifest_kinds().items()}
    lasting = documented("Lasting formats")
    assert lasting | documented("Passing formats") == versions | {
        "tpuflow.listing": listing.FORMAT_VERSION
    }
    sampled = {f["format"]: f["format_version"] for _, f in stored_manifests(RELEASES[-1])}
    assert lasting.items() - sampled.items() == {("tpuflow.listing", listing.FORMAT_VERSION)}


@every_release
def test_every_record_opens_whole_and_a_newer_one_is_refused(sample, tmp_path):
    for path, fields in stored_manifests(sample):
        kind, newer = manifest_kinds()[fields["format"]], tmp_path / "newer"
        fields.pop("seal", None)
        assert json.loads(kind.read(str(path)).to_bytes()).keys() >= fields.keys()
        for change in {"format_version": kind.FORMAT_VERSION + 1}, {"novelty": 1}:
            newer.write_text(json.dumps(fields | change))
            with pytest.raises(tpuflow.InputError, match="Upgrade tpuflow"):
                kind.read(str(newer))


def test_a_listing_opens_and_a_newer_one_is_refused(tmp_path):
    sample = RELEASES[0]  # in later ones, a run that has ended keeps none
    path = min(sample.glob("storage/listings/*.parquet"))
    assert listing.read_listing(Layout(str(sample / "storage")), path.stem)[0].digest
    (tmp_path / "listings").mkdir()
    table = pq.read_table(path).replace_schema_metadata({"format_version": "99"})
    pq.write_table(table, tmp_path / "listings/a.parquet")
    with pytest.raises(tpuflow.InputError, match="Upgrade tpuflow"):
        listing.read_listing(Layout(str(tmp_path)), "a")


@pytest.mark.parametrize(
    "sample",
    [*RELEASES[:-1], pytest.param(RELEASES[-1], marks=pytest.mark.full)],
    ids=lambda path: path.name,
)
@pytest.mark.parametrize("name", MODELS)
def test_a_moved_storage_predicts_as_it_did_and_its_run_goes_on(sample, name, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "moved")
    before = pq.read_table(folder / "storage/predictions" / name)
    again = whole_run(settings_of(folder, name, "predict.incremental=false"), "predict", "again")
    found = pq.read_table(again.predictions)
    assert found.select(["id", "prediction"]).equals(before.select(["id", "prediction"]))
    longer = whole_run(
        settings_of(folder, name, "train.steps=3", "predict.source=", "predict.incremental=false"),
        run_id=name,
    )
    assert (longer.resumed_from_step, longer.steps["prepare"]) == (2, "reused")


@pytest.mark.full
@pytest.mark.parametrize("sample", RELEASES[1:], ids=lambda path: path.name)
def test_adapters_on_a_stored_base_score_as_they_did_and_train_on(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "moved")
    before = pq.read_table(folder / "storage/predictions/adapted").to_pydict()
    [model] = folder.glob("storage/models/text/adapted-*")
    found = tpuflow.load_model(model, {"predict.output": "score"}).predict(
        folder / "data/text.jsonl"
    )
    scores = dict(zip(*found.select(["id", "score"]).to_pydict().values(), strict=True))
    assert [scores[name] for name in before["id"]] == pytest.approx(before["score"], 1e-5)
    longer = whole_run(settings_of(folder, "text", *ADAPTED, "train.steps=3"), run_id="adapted")
    assert longer.resumed_from_step == 2 and len(list(folder.glob("storage/bases/*/arrays*"))) == 1


@pytest.mark.full
@pytest.mark.parametrize("sample", RELEASES[1:], ids=lambda path: path.name)
def test_a_model_with_a_card_and_a_tasks_probe_predicts_as_it_did(sample, tmp_path, monkeypatch):
    code = (sample / "guarded_task.py").read_text()
    (tmp_path / "guarded_task.py").write_text(f"{code}# An edit makes the probe count.\n")
    monkeypatch.setenv(user_code.CODE_PATH_VARIABLE, str(tmp_path))
    [model] = sample.glob("storage/models/guarded/guarded-*")
    assert open_model(str(model)).task_probe and model.name in (model / "README.md").read_text()
    found = tpuflow.load_model(model).predict(sample / "incoming/table.csv")["prediction"]
    expected = json.loads((sample / "guarded.json").read_text())["prediction"]
    assert found.to_pylist() == pytest.approx(expected, abs=1e-5)


@every_release
def test_files_that_were_predicted_are_not_predicted_again(sample, tmp_path):
    folder = shutil.copytree(sample, tmp_path / "moved")
    run = resolve(settings_of(folder, "table"), "predict", "again")
    stored = json.loads((sample / "storage/runs/table/settings.json").read_text())
    predict = run.settings.predict.model_copy(update={"source": stored["predict"]["source"]})
    run = run.model_copy(update={"settings": run.settings.model_copy(update={"predict": predict})})
    seen = listing.read_listing(run.layout, ledger.seen_files(run, open_model(run.model)))
    assert [file.path for file in seen] == ["table.csv"]
