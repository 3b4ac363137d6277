"""Installs MaxText in an environment of its own, and runs its trainer."""

import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
import venv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

VERSION = "0.2.7"
# So that it neither imports nor calls a cloud's services.
_VARIABLES = {"DECOUPLE_GCLOUD": "TRUE", "HF_HUB_OFFLINE": "1"}
_ALONE = {
    "run_name": "bench",
    "dataset_type": "synthetic",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_goodput_recording": False,
    "monitor_goodput": False,
    "enable_tensorboard": False,
    "jax_cache_dir": "",
}
_NAMES = {
    "width": "base_emb_dim",
    "depth": "base_num_decoder_layers",
    "heads": "base_num_query_heads",
    "kv_heads": "base_num_kv_heads",
    "head_size": "head_dim",
    "hidden": "base_mlp_dim",
    "vocabulary": "vocab_size",
    "tied": "logits_via_embedding",
}


def shaped_like(options: Mapping[str, Any], rows: int, length: int) -> dict[str, Any]:
    """MaxText's settings for a `decoder` with these options, and so many rows on each device."""
    shape = {theirs: options[ours] for ours, theirs in _NAMES.items()}
    return shape | {"per_device_batch_size": rows, "max_target_length": length}


def python_of(environment: Path) -> Path:
    """It gets the same JAX as tpuflow has, and libtpu only if tpuflow has that."""
    python = environment / "bin/python"
    if (environment / "complete").exists():
        return python
    if sys.version_info < (3, 12):
        raise SystemExit("MaxText needs Python 3.12. Run the benchmarks with it.")
    print(f"Installing MaxText {VERSION} in {environment}", file=sys.stderr)
    venv.create(environment, with_pip=True)
    install = [python, "-m", "pip", "install", "-q", f"maxtext=={VERSION}"]
    subprocess.run(install, check=True)
    listing = "import importlib.metadata as m, json; print(json.dumps(m.requires('maxtext')))"
    declared = json.loads(subprocess.check_output([python, "-c", listing]))
    needs = [need.partition(";")[0] for need in declared if re.search("extra == .tpu.$", need)]
    needs = [need for need in needs if not need.startswith("libtpu")]
    shared = ["jax", "libtpu"] if importlib.util.find_spec("libtpu") else ["jax"]
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in shared]
    subprocess.run([*install, *needs, *pins], check=True)
    (environment / "complete").touch()
    return python


def lines(
    environment: Path, program: str | tuple[object, ...], folder: Path, settings: Mapping[str, Any]
) -> list[tuple[float, str]]:
    """Run one of its programs, or a script with its first arguments.

    Return what it says, each line with the seconds since its start.
    """
    python = python_of(environment)
    [base] = environment.glob("lib/*/site-packages/maxtext/configs/base.yml")
    chosen = _ALONE | {"base_output_directory": folder} | dict(settings)
    if isinstance(program, str):
        program = "-m", f"maxtext.trainers.pre_train.{program}"
    command = [python, "-u", "-P", *map(str, program), base]
    command += [f"{key}={value}" for key, value in chosen.items()]
    began = time.perf_counter()
    with subprocess.Popen(
        command,
        env=os.environ | _VARIABLES,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        said = [(time.perf_counter() - began, line) for line in process.stdout or ()]
    if process.returncode:
        raise SystemExit("MaxText failed:\n" + "".join(line for _, line in said[-30:]))
    return said
