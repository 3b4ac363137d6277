import os
import subprocess
import sys

import pytest

from support.accelerator import VARIABLE
from support.command import ROOT

pytestmark = pytest.mark.full


def tier(accelerator):
    command = [sys.executable, "-m", "pytest", "-m", "accelerator", "tests/accelerator"]
    environment = os.environ | {VARIABLE: accelerator, "XLA_FLAGS": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.long
def test_it_can_be_rehearsed_on_the_cpu():
    done = tier("cpu-2")
    assert done.returncode == 0 and "A step on cpu-2 took" in done.stdout, done.stdout


def test_a_slice_of_several_hosts_is_refused():
    done = tier("v5e-16")
    assert done.returncode == pytest.ExitCode.USAGE_ERROR and "several hosts" in done.stderr
