import jax
import pytest

from support.command import benchmark

# For W1 of docs/performance.md, by the version of JAX. The TPU compiler's own test is apart.
HELD_GIB = {"0.10.2": 4.191, "0.12.1": 2.865}


@pytest.mark.full
def test_the_step_of_w1_holds_no_more_than_it_did():
    held = benchmark("tpu_compile.py", "w1", "--stand-in")["held_gib"]
    assert jax.__version__ in HELD_GIB, f"Record {held} for this version, at the last release."
    assert held <= 1.03 * HELD_GIB[jax.__version__]
