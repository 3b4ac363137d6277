"""The kinds of source."""

import importlib
import re
from typing import cast

from tpuflow.core import user_code
from tpuflow.data.sources.contract import Request, Source

# The first pattern that matches a location names its module in this package.
SOURCES = {
    r"tfds:.*": "tfds",
    r"synthetic": "synthetic",
    user_code.REFERENCE: "custom",
    r".*": "files",
}


def source_for(request: Request) -> Source:
    name = next(SOURCES[p] for p in SOURCES if re.fullmatch(p, request.location, re.DOTALL))
    if not request.predicting and (request.data.mixture or request.data.splits.elsewhere):
        name = "combined"
    return cast(Source, importlib.import_module(f"{__name__}.{name}"))
