import json
import shutil

import pyarrow.parquet as pq
import pytest

from support.runs import settings_for, whole_run


@pytest.mark.full
@pytest.mark.long
def test_a_worse_model_is_not_promoted_and_the_champion_predicts(photos, tmp_path):
    incoming = shutil.copytree(photos / "red", tmp_path / "incoming")
    (incoming / "broken.png").write_bytes(b"not a picture")
    shared = (photos, tmp_path / "storage", f"predict.source={incoming}", "promote.metric=loss")
    good = dict(whole_run(settings_for(*shared, "evaluate.accelerator=cpu-2")))
    assert (tmp_path / "storage/runs" / good["run_id"] / "jobs/evaluate").exists()
    # At another image size, so that the champion needs rows of its own.
    worse = dict(
        whole_run(settings_for(*shared, "train.steps=1", "data.image_size=5"), run_id="two")
    )
    assert good["promoted"] and not worse["promoted"]
    assert f"does not beat the champion's {good['metrics']['loss']:.6g}" in worse["reason"]
    assert all(worse[field] for field in ("metrics", "model", "weights_sha256", "report"))
    champion = json.loads((tmp_path / "storage/models/colours/champion.json").read_text())
    assert good["model"].endswith(champion["version"])

    table = pq.read_table(worse["predictions"])
    assert table.equals(pq.read_table(good["predictions"]))
    rows = {row["id"]: row for row in table.to_pylist()}
    assert sorted(rows) == sorted(path.name for path in incoming.iterdir())
    broken = rows.pop("broken.png")
    assert broken["prediction"] is None and "not an image" in broken["error"]
    assert {(row["prediction"], row["label"], row["error"]) for row in rows.values()} == {
        ("red", None, None)
    }
