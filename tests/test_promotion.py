from concurrent.futures import ThreadPoolExecutor

import pytest

from support.runs import settings_for
from tpuflow.components.registry import Promotion, Registry
from tpuflow.core.errors import InputError


def test_of_racing_promotions_one_wins(tmp_path):
    registry = Registry.of(settings_for("x", tmp_path))
    rivals = [
        Promotion(number=1, version=f"v{n}", run_id="r", metrics={}, reason="") for n in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(registry.add, rivals))
    registry.publish()
    assert won.count(True) == 1
    assert Promotion.read(registry.uri("champion.json")) == rivals[won.index(True)]


@pytest.mark.parametrize(("wanted", "message"), [("champion", "no champion"), ("v1", "no version")])
def test_a_missing_model_is_explained(tmp_path, wanted, message):
    with pytest.raises(InputError, match=message):
        Registry.of(settings_for("x", tmp_path)).locate(wanted)
