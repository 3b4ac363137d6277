"""Keeps in storage what took long to find out about a source, for other tasks and later runs."""

from collections.abc import Callable
from typing import Any, TypeVar

from tpuflow.core import storage
from tpuflow.core.layout import Layout
from tpuflow.core.manifests import Manifest
from tpuflow.runs import reuse

Finding = TypeVar("Finding", bound=Manifest)


def remembered(
    layout: Layout, kind: type[Finding], about: Any, find_out: Callable[[], Finding]
) -> Finding:
    """Of several tasks that find it out at once, all get the answer of the first."""
    uri = layout.finding(f"{kind.FORMAT}-{reuse.data_key(about)}")
    if known := reuse.find(kind, uri):
        return known
    found = find_out()
    if not storage.create(uri, found.to_bytes()) and (first := reuse.find(kind, uri)):
        return first
    if not reuse.find(kind, uri):  # the one that lay there is damaged
        found.write(uri)
    return found
