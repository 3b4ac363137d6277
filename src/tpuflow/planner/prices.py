"""What an hour of an accelerator costs: the dated list, under the user's own prices."""

import functools
import importlib.resources
from typing import Any

import yaml

from tpuflow.config.settings import Settings


@functools.cache
def price_list() -> dict[str, Any]:
    return yaml.safe_load((importlib.resources.files(__package__) / "prices.yaml").read_bytes())


def hourly(settings: Settings, capacity: str) -> float | None:
    """Return the price of all its chips, where one is known."""
    slice_, key = settings.hardware, capacity.replace("-", "_")
    given = getattr(settings.prices.get(slice_.chip.name), key, None)
    price = given or price_list()["chips"].get(slice_.chip.name, {}).get(key)
    return price * slice_.chips if price else None
