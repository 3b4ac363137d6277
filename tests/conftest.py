import contextlib
import gc
import os

import hypothesis
import pytest

from tpuflow.core.offline import offline_environment

os.environ.update(offline_environment())
UNSKIPPED = ("full", "compiler", "kubeflow", "accelerator")
gc.set_threshold(50_000)  # JAX keeps millions of objects, which each full collection walks
hypothesis.settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.register_profile(
    "thorough", hypothesis.settings.get_profile("quick"), max_examples=1000
)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    if config.option.markexpr == "accelerator":
        config.option.numprocesses = 0  # only one process can hold a chip
    return (yield)


def pytest_configure(config):
    if config.option.markexpr == "accelerator":
        from support.accelerator import under_test

        if under_test().platform == "cpu":
            os.environ["JAX_PLATFORMS"] = "cpu"
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"
        # The models are so small that compiling them takes longer than running them.
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    import jax

    jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(scope="session", autouse=True)
def compiled_once(tmp_path_factory):
    """Many tests train the same small models."""
    import jax

    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """What the other tiers need is installed for them, so only the quick tier may skip."""
    report = yield
    if report.skipped and any(map(item.get_closest_marker, UNSKIPPED)):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    from support.data import write_photos

    return write_photos(tmp_path_factory.mktemp("photos"), 120)


@contextlib.contextmanager
def _bucket(server, folder):
    with server(folder) as environment, pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from support.servers import BUCKET, s3_server

    with _bucket(s3_server, tmp_path_factory.mktemp("s3")):
        yield f"s3://{BUCKET}"


@pytest.fixture(scope="session")
def gs(tmp_path_factory):
    from support.servers import BUCKET, gcs_emulator

    with _bucket(gcs_emulator, tmp_path_factory.mktemp("gs")):
        yield f"gs://{BUCKET}"
