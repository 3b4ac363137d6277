from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from support.command import ROOT
from support.data import customers, write_csv
from support.runs import LEARNER, settings_for, whole_run
from tpuflow.checkpoints.export import write_model
from tpuflow.data.history import seen_by
from tpuflow.models.contracts import Measures
from tpuflow.runs.artifacts import Evaluated
from tpuflow.runs.diagnosis import Diagnosis, Slice
from tpuflow.runs.model_card import card_of, write_card
from tpuflow.runs.registry import ModelManifest, open_model

MODELS = ROOT / "tests/samples/2/storage/models"
ODD = "<img src=x> [a](b) `` | *c*\n# d"


def scored(by_label=(), slices=()):
    return Evaluated(
        status="ran",
        measures=Measures(metrics={"loss": 0.5}, by_label=dict(by_label)),
        baseline={"loss": 0.7},
        metric="loss",
        diagnosis=Diagnosis(slices=slices),
    )


def table_model(**lineage):
    manifest = ModelManifest.read(f"{MODELS}/table/table-a128608c/model.json")
    return manifest.model_copy(update={"lineage": manifest.lineage.model_copy(update=lineage)})


def test_the_weakest_are_named_and_text_stays_text(tmp_path):
    by_label = {"a": {"recall": 0.9, "support": 9}, ODD: {"recall": 0.25, "support": 8}}
    losses = {"north": (40, 0.2), "south": (30, 0.8), "tiny": (2, 9.0)}
    slices = [
        Slice(column="region", value=name, rows=rows, metrics={"loss": loss})
        for name, (rows, loss) in losses.items()
    ]
    options = {"api_token": "hunter2", "url": "https://me:hunter2@host/x?sig=hunter2", "a": "```"}
    manifest = table_model(source=ODD, settings={"model": {"options": options}})
    evaluated = scored(by_label | {"none": {"recall": 0, "support": 0}}, slices)
    card = card_of(
        str(tmp_path), manifest, None, evaluated.model_copy(update={"baseline_name": ODD})
    )
    assert "it finds 25%" in card and "No test row has `none`" in card
    assert "weakest on `south`: `loss` is 0.8 on those 30 rows" in card
    assert "hunter2" not in card and "https://host/x" in card
    page = MarkdownIt("commonmark").enable("table").render(card)
    assert not any(tag in page for tag in ("<img", "<a ", "<em>"))
    assert (page.count("<h1>"), page.count("<h2>"), page.count("<th>")) == (1, 5, 3)
    assert page.count("&lt;img src=x&gt; [a](b) `` | *c*\\n# d") == 3


def test_only_a_published_ancestor_is_unknown(tmp_path):
    origins = {"": False, "hf:a/b@c": True, "/s/models/table/table-a128608c": False}
    for origin, is_unknown in origins.items():
        assert ("is unknown" in card_of(str(tmp_path), table_model(init_from=origin))) == is_unknown


@pytest.mark.parametrize("added", ["", "Not for credit decisions.\n"])
def test_a_card_that_a_person_has_edited_stays(tmp_path, added):
    write_card(str(tmp_path), table_model(), None)
    (card := tmp_path / "README.md").write_text(added + card.read_text())
    write_card(str(tmp_path), table_model(), None, scored())
    assert card.read_text().startswith(added)
    assert ("has not been scored" in card.read_text()) == bool(added)


@pytest.mark.full
def test_a_runs_version_and_its_export_have_the_card(tmp_path):
    rows = customers(300)
    source = write_csv(tmp_path / "data/a.csv", rows)
    given = (*LEARNER, "data.label=plan", "data.id=code")
    summary = whole_run(settings_for(source, tmp_path / "storage", *given))
    card = Path(summary.model, "README.md").read_text()
    counts = " | ".join(str(summary.rows[split]) for split in ("train", "validation", "test"))
    assert f"| rows | {counts} |" in card and f"only {summary.rows['test']} rows" in card
    assert f"| `loss` | {summary.metrics['loss']:.4g} | {summary.baseline['loss']:.4g} |" in card
    assert "learning_rate: 0.05" in card and "- Run: `one`" in card
    assert not any(f"`{row['code']}`" in card for row in rows)
    manifest, out = ModelManifest.read(f"{summary.model}/model.json"), tmp_path / "out"
    write_model(open_model(summary.model), "", str(out), manifest, seen_by(summary.model))
    assert (out / "README.md").read_text() == card
