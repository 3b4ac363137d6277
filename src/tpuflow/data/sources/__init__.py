"""The kinds of source."""

import importlib
import re
from typing import cast

from tpuflow.core import user_code
from tpuflow.core.errors import InputError
from tpuflow.data.sources.contract import Request, Source

# The first pattern that matches a location names its module in this package, and the one form that
# it gives, if it does not give all.
SOURCES = {
    r"tfds:.*": ("tfds", "table"),
    r"synthetic": ("synthetic", "documents"),
    user_code.REFERENCE: ("custom", ""),
    r".*": ("files", ""),
}


def source_for(request: Request) -> Source:
    name, form = next(SOURCES[p] for p in SOURCES if re.fullmatch(p, request.location, re.DOTALL))
    if form not in ("", request.form.name):
        fix = "It is for language models." if form == "documents" else "Give it files."
        fix = "Give it files of text." if request.tokenizer and form == "table" else fix
        raise InputError(f"{request.key}: this task cannot read {request.location}. {fix}")
    return cast(Source, importlib.import_module(f"{__name__}.{name}"))
