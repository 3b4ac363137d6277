"""An upstream step's Dataset as the source."""

import shutil
from types import SimpleNamespace

import pytest
from kfp import dsl

from support.data import customers, write_csv
from support.runs import settings_for
from tpuflow.components.resolve.component import resolve
from tpuflow.config.run_form import as_document
from tpuflow.preflight.preparation import prepare
from tpuflow.runs import claims, removal
from tpuflow.runs.artifacts import Run
from tpuflow.runs.cleaning import survey
from tpuflow.runs.registry import Registry


def resolved(folder, name, **more):
    """As on Kubeflow, where the artifact's file is there for this one step alone."""
    data = SimpleNamespace(uri=f"minio://mlpipeline/v2/{name}/rows", path=str(folder / "pod/rows"))
    settings, run = (
        settings_for("", folder / "s", "data.label=plan"),
        dsl.Artifact(uri=str(folder / "run")),
    )
    resolve(as_document(settings), run, data=data, default_run_id="job", **more)
    shutil.rmtree(folder / "pod")
    return Run.read(run.path), run.metadata


@pytest.mark.parametrize("files", [["rows"], ["rows/a.csv", "rows/more/b.csv"]])
def test_it_outlives_its_step_is_prepared_once_and_is_cleaned_with_its_runs(tmp_path, files):
    runs = []
    for name in ("first", "second"):
        for at, file in enumerate(files):
            write_csv(tmp_path / "pod" / file, customers(60, 60 * at))
        run, metadata = resolved(tmp_path, name)
        runs.append(run)
        prepared = prepare(run)
        assert sum(prepared.rows.values()) == 60 * len(files)
        assert prepared.status == {"first": "ran", "second": "reused"}[name]
        assert run.occasion.artifact == f"minio://mlpipeline/v2/{name}/rows"
        assert metadata["run_id"] == run.run_id and "label: plan" in metadata["settings"]
    assert runs[0].run_id != runs[1].run_id
    for run in runs:
        removal.remove(survey(Registry.of(run.settings), 0).unused)
        assert list(tmp_path.glob("s/inputs/*/files/rows"))
        claims.finish(run)
    removal.remove(survey(Registry.of(run.settings), 0).unused)
    assert not list(tmp_path.glob("s/inputs/*"))


def test_it_is_refused_beside_another_source_or_with_nothing_in_it(tmp_path, capsys):
    for more, said in (({}, "nothing is at minio://"), ({"data_source": "/a"}, "only one of them")):
        with pytest.raises(SystemExit):
            resolved(tmp_path, "a", **more)
        assert said in capsys.readouterr().err
