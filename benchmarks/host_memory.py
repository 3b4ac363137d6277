"""Measures the host memory that importing, saving, restoring and exporting take beside the state.

    python benchmarks/host_memory.py [KEY=VALUE ...]

Each phase has a process of its own. Its figure is the peak of resident memory, less what the
process held before and less the state that the phase is meant to leave, over the model's bytes.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

from tpuflow.checkpoints import catalogue, chunks
from tpuflow.checkpoints.export import export_best
from tpuflow.checkpoints.hub_export import write_hub_model
from tpuflow.checkpoints.pretrained.loading import from_safetensors
from tpuflow.config import overrides
from tpuflow.config.settings_file import settings_from
from tpuflow.core import progress
from tpuflow.engine.network import Network, weight_shapes
from tpuflow.models.spec import specify
from tpuflow.parallel.sharding import make_mesh
from tpuflow.preflight.preparation import prepare
from tpuflow.preflight.resolution import resolve
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset
from tpuflow.training import saving, train_step

PHASES = ("save", "restore", "register", "export", "import")
SHAPE = {"width": 1024, "depth": 16, "heads": 16, "kv_heads": 4, "vocabulary": 32_000}


def resident(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def measure(phase: str, folder: Path) -> float:
    progress.mute()
    run, dataset = Run.read(f"{folder}/run.json"), Dataset.read((folder / "dataset").read_text())
    jax.config.update("jax_num_cpu_devices", run.settings.hardware.devices)
    spec = specify(run.settings, dataset.preprocessing)
    network = Network(spec, make_mesh(run.settings.mesh_shape, jax.devices()), "float32")
    model_bytes = 4 * sum(map(math.prod, weight_shapes(spec).values()))
    if phase == "save":
        # Random moments, since zeros would take no room once compressed.
        state = {
            group: train_step.initial_state(network, seed)["weights"]
            for seed, group in enumerate(train_step.state_shapes(network))
        }
        jax.block_until_ready(state)
    Path("/proc/self/clear_refs").write_text("5")
    before, left = resident("VmRSS"), None
    if phase == "save":
        saver = saving.Saver(run, spec, network.mesh, None)
        saver.save(1, state, 0)
        saver.amend(state["weights"], {"validation": {}})
        # A step takes over the state's memory, unless a save still holds it.
        doubled = jax.jit(lambda state: jax.tree.map(lambda a: 2 * a, state), donate_argnums=0)
        state = jax.block_until_ready(doubled(state))
        saver.wait()
    elif phase == "restore":
        left = saving.restore(run, train_step.state_shapes(network))[1]
    elif phase == "register":
        model = catalogue.best_checkpoint(run).model(run)
        chunks.weights_sha256(model.arrays, model.checksums)
        export_best(run)
    elif phase == "export":
        model, tokenizer = catalogue.best_checkpoint(run).model(run), run.layout.tokenizer("bytes")
        write_hub_model(model, tokenizer, f"{folder}/exported", "float32")
    else:
        left = train_step.initial_state(network, 0, from_safetensors(f"{folder}/exported", network))
    state_bytes = np.sum([a.nbytes for a in jax.tree.leaves(jax.block_until_ready(left))])
    return round((resident("VmHWM") - before - state_bytes) / model_bytes, 2)


def main(changes: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        document = {
            "name": "memory",
            "storage": f"{folder}/storage",
            "data": {"source": "synthetic", "length": 8},
            "model": {"name": "decoder", "options": SHAPE},
        }
        run = resolve(settings_from(document, overrides.parse(changes)), "train", "memory")
        run.write(f"{folder}/run.json")
        Path(folder, "dataset").write_text(uri := prepare(run).dataset)
        shapes = weight_shapes(specify(run.settings, Dataset.read(uri).preprocessing))
        figures = {
            phase: float(subprocess.check_output([sys.executable, __file__, phase, folder]))
            for phase in PHASES
        }
    megabytes = round(4 * sum(map(math.prod, shapes.values())) / 1e6)
    print(json.dumps({"accelerator": run.settings.accelerator, "model_mb": megabytes, **figures}))


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in PHASES:
        print(measure(sys.argv[1], Path(sys.argv[2])))
    else:
        main(sys.argv[1:])
