import json
import os
import subprocess
import sys

import pytest

from support import tpu_compile
from support.command import benchmark

pytestmark = pytest.mark.compiler


def test_the_training_step_compiles_for_a_tpu(tmp_path):
    accelerator, kind, devices = "v5e-16", "TPU v5 lite", 16
    command = [sys.executable, "-P", tpu_compile.__file__, accelerator, "mlp", "cnn", "vit"]
    environment = os.environ | {"TPU_LOG_DIR": str(tmp_path), "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) == 3
    for found in results.values():
        assert (found["kind"], found["devices"], found["bfloat16"]) == (kind, devices, True)
        assert found["state_bytes"] / devices <= found["donated_bytes"] < found["state_bytes"]


def test_llama3_1b_compiles_with_splash_attention_and_fits_a_v5e_16(tmp_path):
    shared = {"TPU_LOG_DIR": str(tmp_path), "ALLOW_MULTIPLE_LIBTPU_LOAD": "1"}
    found = benchmark("tpu_compile.py", "1b", **shared)
    assert found["splash"] and found["accumulation"] == 1
    assert 12 * 1.2e9 / 16 / 2**30 < found["peak_gib"] < 1.03 * 2.85  # it has taken 2.8
