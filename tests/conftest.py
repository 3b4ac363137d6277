import os

import hypothesis
import pytest

from tpuflow.core.offline import OFFLINE_ENVIRONMENT

os.environ.update(OFFLINE_ENVIRONMENT, JAX_PLATFORMS="cpu")
hypothesis.settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40
)
hypothesis.settings.load_profile("quick")


def pytest_configure():
    import jax

    jax.config.update("jax_num_cpu_devices", 8)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """What a test of the full tier needs is installed for it, so a skip there is a failure."""
    report = yield
    if report.skipped and item.get_closest_marker("full"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    from support.data import write_photos

    return write_photos(tmp_path_factory.mktemp("photos"), 120)
