"""The real command under strain. Nothing is lost, no process is left, and the next run works."""

import contextlib
import io
import json
import os
import secrets
import shutil
import signal
import subprocess
import time

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from support.command import COMMAND, sets, write_config
from support.data import write_photos
from support.dropping import dropping
from support.servers import eventually
from tpuflow.core import storage

pytestmark = [pytest.mark.full, pytest.mark.long]
STEPS = [
    "resolve",
    "prepare",
    "plan",
    "train",
    "checkpoint",
    "evaluate",
    "promote",
    "predict",
    "report",
]
MEMORY_CAP = 3 * 2**30  # for all of a run's processes together


class Started:
    def __init__(self, config, *changes, run_id="one", **environment):
        self._mark = secrets.token_hex(8)
        self.process = subprocess.Popen(
            [*COMMAND, "run", config, "--run-id", run_id, "--json", *sets(*changes)],
            env=os.environ | environment | {"STRESS_MARK": self._mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def processes(self):
        """By a variable that all inherit, for an orphan is no child."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("STRESS_MARK") == self._mark:
                    yield process

    def end(self):
        out, self.said = self.process.communicate(timeout=900)
        eventually(lambda: not list(self.processes()), 10)
        assert "Traceback" not in self.said, self.said
        return json.loads(out)

    def result(self):
        found = self.end()
        assert "error" not in found, self.said
        return found


def outcome(result):
    table = pq.read_table(io.BytesIO(storage.read(f"{result['predictions']}/part-000000.parquet")))
    return result["weights_sha256"], result["metrics"], table.to_pydict()


@pytest.fixture(scope="module")
def undisturbed(photos, tmp_path_factory):
    return outcome(Started(write_config(tmp_path_factory.mktemp("calm"), photos)).result())


def many_rows(folder):
    """Five million, in 500 files, of 1,000 classes."""
    folder.mkdir()
    for number in range(500):
        kind = (draw := np.random.default_rng(number)).integers(1000, size=10_000)
        digits = {
            f"x{n}": (kind // 10**n % 10 + draw.normal(0, 0.1, len(kind))).round(3)
            for n in range(3)
        }
        pyarrow.csv.write_csv(
            pa.table(digits | {"label": [f"k{k}" for k in kind]}), folder / f"{number}.csv"
        )
    return 5_000_000


def many_photos(folder):
    colours = {f"c{n}": [28 * (n // 10**d % 10) for d in range(3)] for n in range(1000)}
    write_photos(folder, 50_000, colours, side=16)
    return 50_000


@pytest.mark.parametrize("write", [many_rows, many_photos])
def test_ten_times_the_rows_files_classes_and_steps_under_a_memory_cap(write, tmp_path):
    rows, peak = write(tmp_path / "data"), 0
    changes = (
        "train.steps=10000",
        "train.batch_size=64",
        "train.log_every=10",
        "train.augment=none",
    )
    run = Started(
        write_config(tmp_path, tmp_path / "data", *changes, "checkpoint.every_steps=1000")
    )
    while run.process.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(process.memory_info().rss for process in run.processes()))
        if peak > MEMORY_CAP:
            run.process.kill()
        # This reads too, for the result of 1,000 classes is more than a pipe holds.
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.process.communicate(timeout=0.3)
    print(f"The peak was {peak / 2**30:.2f} GiB")
    assert peak <= MEMORY_CAP
    result = run.result()
    assert sum(result["rows"].values()) == rows and result["metrics"]["accuracy"] > 0.5
    ids = pq.read_table(result["predictions"])["id"]
    assert len(ids.unique()) == len(ids) == result["rows"]["test"]


def test_two_runs_at_once_on_one_storage(photos, undisturbed, tmp_path):
    config = write_config(tmp_path, photos)
    runs = Started(config), Started(config, "train.seed=1", run_id="two")
    first, second = (run.result() for run in runs)
    assert outcome(first) == undisturbed != outcome(second)
    champion = json.loads((tmp_path / "storage/models/colours/champion.json").read_text())
    assert champion["metrics"]["accuracy"] == max(r["metrics"]["accuracy"] for r in (first, second))
    assert champion["number"] == first["promoted"] + second["promoted"]


def test_ctrl_c_in_every_step(photos, undisturbed, tmp_path):
    config, stopped = write_config(tmp_path, photos), 0
    (scratch := tmp_path / "scratch").mkdir()
    for step in STEPS:
        run = Started(config, TMPDIR=str(scratch))
        while (line := run.process.stderr.readline()) and line.strip() != step:
            pass
        time.sleep(5 if step == "train" else 0)
        os.killpg(run.process.pid, signal.SIGINT)
        stopped += "--run-id one" in run.end().get("error", "")
        assert not list(scratch.iterdir()), step
    assert stopped >= len(STEPS) - 1  # the report may be done sooner
    assert outcome(Started(config).result()) == undisturbed


def test_a_storage_server_that_drops_requests(s3, photos, undisturbed, tmp_path):
    storage.copy_folder(str(photos), f"{s3}/dropping/photos")
    config = write_config(tmp_path, f"{s3}/dropping/photos", f"storage={s3}/dropping/storage")
    with dropping(os.environ["AWS_ENDPOINT_URL"].removeprefix("http://"), 0.05) as (url, faults):
        result = Started(config, AWS_ENDPOINT_URL=url).result()
    assert len(set(faults)) == 4 and len(faults) > 30 and outcome(result) == undisturbed


@pytest.mark.parametrize("holds_temporary_files", [False, True])
def test_a_full_disk(photos, undisturbed, tmp_path, holds_temporary_files):
    (disk := tmp_path / "disk").mkdir()
    config, failures = write_config(tmp_path, photos, f"storage={disk}/storage"), 0
    own = {"TMPDIR": str(disk)} if holds_temporary_files else {}
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", disk], check=True)
    try:
        for kibibytes in (16, 200, 2500, 99_000):
            subprocess.run(["mount", "-o", f"remount,size={kibibytes}k", disk], check=True)
            if "error" in (result := Started(config, **own).end()):
                assert "No space left" in result["error"], (kibibytes, result["error"])
                failures += 1
        assert failures >= 2 and outcome(result) == undisturbed
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_paths_with_spaces_and_accents(photos, undisturbed, tmp_path):
    folder = tmp_path / "Zoë's données [2026] 100% #1"
    shutil.copytree(photos, folder / "mes photos")
    (scratch := folder / "tmp python3").mkdir()
    result = Started(write_config(folder, folder / "mes photos"), TMPDIR=str(scratch)).result()
    assert outcome(result) == undisturbed and result["model"].startswith(str(folder))
