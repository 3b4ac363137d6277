"""Storage as each release has written it. `python -m support.samples FOLDER` writes a new one."""

import contextlib
import functools
import importlib
import json
import os
import pkgutil
import shutil
import socket
import sys
from pathlib import Path

import tpuflow.components
from support.data import customers, write_csv
from support.families import ratings
from support.language import sums, write_jsonl
from support.runs import settings_for, whole_run
from tpuflow.components.promote.by_hand import promote_version
from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.core.manifests import Manifest
from tpuflow.runs.registry import Candidate, Registry

SAMPLES = Path(__file__).parents[1] / "samples"
SHORT = ("train.steps=2", "train.batch_size=4", "predict.incremental=true", "predict.top_k=2")
MODELS = {
    "table": ("data.label=plan", "model.options={width: 4, depth: 1}"),
    "text": (
        *("model.name=decoder", "model.options={width: 4, heads: 1, depth: 1, hidden: 4}"),
        *("data.length=32", "predict.max_new_tokens=3"),
    ),
    "ratings": ("model.name=dlrm", "model.options={width: 2, hidden: 2}"),
}
# LoRA on the champion of `text`, which it does not replace.
ADAPTED = ("model={init_from: champion, lora: {rank: 2, base: int4}}", "promote.threshold=0")
ADAPTED += ("predict={batch_size: 4}", "train.learning_rate=0.1")


def settings_of(folder, name, *changes):
    [source], [incoming] = (folder.glob(f"{kind}/{name}.*") for kind in ("data", "incoming"))
    own = f"name={name}", f"predict.source={incoming}", *SHORT, *MODELS[name], *changes
    return settings_for(source, folder / "storage", *own)


@functools.cache
def manifest_kinds():
    """Every format that tpuflow has, by its name."""
    for module in pkgutil.walk_packages(tpuflow.__path__, "tpuflow."):
        # The second needs an extra, and its format is TensorFlow's.
        if not module.name.startswith(("tpuflow.__main__", "tpuflow.checkpoints.savedmodel.")):
            importlib.import_module(module.name)

    def below(kind):
        return [found for inner in kind.__subclasses__() for found in (inner, *below(inner))]

    return {f"tpuflow.{kind.FORMAT}": kind for kind in below(Manifest) if "FORMAT" in vars(kind)}


def stored_manifests(folder):
    for path in sorted(folder.rglob("*.json")):
        if str((fields := json.loads(path.read_text())).get("format")).startswith("tpuflow."):
            yield path, fields


def write_sample(folder):
    """The folder's path is stored in it, so take one that says nothing of the machine."""
    socket.gethostname = lambda: "sample"  # which promotions record
    write_csv(folder / "data/table.csv", customers(40))
    write_csv(folder / "incoming/table.csv", customers(3, 100))
    write_jsonl(folder / "data/text.jsonl", sums(30))
    write_jsonl(folder / "incoming/text.jsonl", sums(2))
    write_csv(folder / "data/ratings.csv", ratings(12, 20))
    write_csv(folder / "incoming/ratings.csv", [{"userId": 1}, {"userId": 2}])
    with contextlib.suppress(InputError):
        whole_run(settings_of(folder, "table", "data.label=none"), run_id="failed")
    (folder / "storage/runs/failed/.lock").unlink()
    for name in MODELS:
        if not (result := whole_run(settings := settings_of(folder, name), run_id=name)).promoted:
            promote_version(settings, Path(result.model).name)  # two steps seldom beat a baseline
            whole_run(settings, run_id=name)
        Registry.of(settings).nominate(
            Path(result.model).name, Candidate(run_id=name, reason="it won")
        )
        for passing in ("tensorboard", "jobs"):
            shutil.rmtree(folder / "storage/runs" / name / passing)
        for passing in ("report.html", ".lock"):
            (folder / "storage/runs" / name / passing).unlink()
    write_adapted(folder)
    write_guarded(folder)


def write_adapted(folder):
    whole_run(settings_of(folder, "text", *ADAPTED), run_id="adapted")
    for passing in ("tensorboard", "jobs"):
        shutil.rmtree(folder / "storage/runs/adapted" / passing)
    for passing in ("report.html", ".lock"):
        (folder / "storage/runs/adapted" / passing).unlink()
    shutil.rmtree(folder / "storage/results")


GUARDED = """from tpuflow.models import call


class Total:
    def forward(self, models, batch, keys):
        return call(models["model"], batch).sum(-1)

    def loss(self, outputs, labels):
        return (outputs - 1) ** 2

    def predict(self, models, batch, keys):
        return 2 * self.forward(models, batch, keys)
"""


def write_guarded(folder):
    """A model with its card, and with the probe of a user's task."""
    (folder / "guarded_task.py").write_text(GUARDED)
    os.environ[user_code.CODE_PATH_VARIABLE] = str(folder)
    changes = "name=guarded", "task=guarded_task:Total", "data.label=", "data.ignore=plan"
    settings = settings_of(folder, "table", *changes, "predict={}")
    model = whole_run(settings, run_id="guarded").model
    found = tpuflow.load_model(model).predict(folder / "incoming/table.csv")
    (folder / "guarded.json").write_text(json.dumps(found.select(["prediction"]).to_pydict()))
    for passing in ("runs/guarded", "predictions/guarded", "results"):
        shutil.rmtree(folder / "storage" / passing)


if __name__ == "__main__":
    write_sample(Path(sys.argv[1]))
