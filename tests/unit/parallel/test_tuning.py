import concurrent.futures

import jax
import jax.numpy as jnp
import pytest

from support import programs
from support.language import network_for
from tpuflow.config.chips import CHIPS
from tpuflow.parallel import compiler_options
from tpuflow.parallel.compiler_options import options_for, vmem_kib
from tpuflow.parallel.tuning import TUNING, VMEM_OPTION, Tuning, tuning_for

pytestmark = pytest.mark.full
COLLECTIVE_MATMUL = "xla_jf_spmd_threshold_for_windowed_einsum_mib"


def mesh_of(chip, devices=16):
    return programs.abstract_mesh(chip, {"data": 1, "fsdp": devices, "tensor": 1})


def test_every_tpu_is_known_by_jaxs_name_for_it():
    tpus = [name for name, chip in CHIPS.items() if chip.platform == "tpu"]
    assert all(tuning_for(mesh_of(name)) is TUNING[name] for name in tpus)


def test_options_follow_the_chip_the_slice_and_the_policy():
    for chip in TUNING:  # elsewhere libtpu warns of wrong results
        assert ("xla_tpu_enable_async_collective_fusion" in options_for(mesh_of(chip))) == (
            chip == "v5e"
        )
    sizes = [n for n in (4, 8, 32, 64) if COLLECTIVE_MATMUL in options_for(mesh_of("v6e", n))]
    assert sizes == [8, 32]
    added = options_for(mesh_of("v6e"), offloading=True).keys() - options_for(mesh_of("v6e"))
    assert "xla_tpu_host_transfer_overlap_limit" in added
    assert not options_for(network_for()[0].mesh, offloading=True)


def test_the_users_own_flags_win(monkeypatch):
    mesh = mesh_of("v6e")
    tuned = options_for(mesh)
    assert vmem_kib(mesh) == int(tuned[VMEM_OPTION]) == 98_304
    flags = f"--{VMEM_OPTION}=32768 --noxla_tpu_assign_all_reduce_scatter_layout"
    monkeypatch.setenv("LIBTPU_INIT_ARGS", flags)
    left_out = tuned.keys() - options_for(mesh)
    assert left_out == {VMEM_OPTION, "xla_tpu_assign_all_reduce_scatter_layout"}
    assert vmem_kib(mesh) == 32_768


def test_a_refused_option_is_dropped_with_one_note_and_the_rest_reach_the_compiler(
    monkeypatch, tmp_path, capsys
):
    """The CPU's compiler refuses a TPU's options, as a later libtpu may."""
    tuning = Tuning(("xla_tpu_no_such_thing=true", f"xla_dump_to={tmp_path}"), vmem_kib=98_304)
    monkeypatch.setattr(compiler_options, "tuning_for", lambda _: tuning)
    monkeypatch.setattr(compiler_options, "refusals", {})
    network, _ = network_for("accelerator=cpu-2")

    def called(x):
        return 2 * x

    def traced(x):
        return 3 * x

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        doubled = pool.map(
            lambda n: network.jit(called, donate_argnums=0)(jnp.float32(n)), range(4)
        )
        assert list(doubled) == [0, 2, 4, 6]
    assert network.jit(traced).trace(jnp.float32(0)).lower().compile()(jnp.float32(2)) == 6
    assert list(tmp_path.glob("*jit_called*")) and list(tmp_path.glob("*jit_traced*"))
    said = capsys.readouterr().err
    assert said.count("without xla_tpu_no_such_thing=true") == 1 and "xla_dump_to" not in said
    assert vmem_kib(network.mesh) == 16_384  # so that the kernels' blocks shrink


def test_float32_is_asked_for_within_the_models_programs_alone():
    def square(x):
        return x @ x

    x = jnp.ones((4, 4))
    assert "HIGHEST" in network_for()[0].jit(square).trace(x).lower().as_text()
    assert "HIGHEST" not in jax.jit(square).trace(x).lower().as_text()
