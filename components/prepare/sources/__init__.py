"""The kinds of source."""

import importlib
import re
from typing import cast

from tpuflow.components.prepare.sources.contract import Source

# The first pattern that matches a location names its module in this package.
SOURCES = {
    r"tfds:.*": "tfds",
    r".*": "image_folder",
}


def source_for(location: str) -> Source:
    name = next(name for form, name in SOURCES.items() if re.fullmatch(form, location, re.DOTALL))
    return cast(Source, importlib.import_module(f"{__name__}.{name}"))
