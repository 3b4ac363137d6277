"""The processors: the ways in which raw records become arrays of fixed shape."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from tpuflow.core import user_code
from tpuflow.models.catalogue import processor_of

if TYPE_CHECKING:
    from tpuflow.data.processors.contract import Processor

# A name is also that of its module in this package.
PROCESSORS = {
    "table": "Table",
    "text": "Text",
    "molecules": "Molecules",
    "interactions": "Interactions",
    "documents": "Documents",
    "passages": "Passages",
    "pairs": "Pairs",
    "structures": "Structures",
}


def processor_named(name: str) -> "Processor":
    if user_code.is_reference(name):
        return importlib.import_module(f"{__name__}.custom").Custom(name)
    return pkgutil.resolve_name(f"{__name__}.{name}:{PROCESSORS[name]}")(name)


def processor_for(model: str, task: str) -> "Processor":
    return processor_named(processor_of(model, task))
