"""`tpuflow clean`."""

import collections
import contextlib
from typing import Annotated

import typer
from rich.filesize import decimal
from tabulate import tabulate

from tpuflow.cli import options
from tpuflow.core.progress import printable
from tpuflow.runs import claims, removal
from tpuflow.runs.cleaning import Inventory, survey
from tpuflow.runs.registry import Registry


def clean_command(
    config: options.Config,
    days: Annotated[
        float, typer.Option(min=0, metavar="N", help="Keep the runs of the last so many days.")
    ] = 30,
    yes: Annotated[bool, typer.Option("--yes", help="Remove it, and do not only show it.")] = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Show old runs and unused data, and with --yes remove them."""
    settings = options.opened(config, assignments)
    registry = Registry.of(settings)
    with claims.cleaning(registry.layout) if yes else contextlib.nullcontext():
        found = survey(registry, days)
        if listed := _listed(found):
            typer.echo(printable(listed), err=as_json)
        if yes:
            removal.remove(found.unused)
    size = sum(item.bytes for item in found.unused)
    text = f"Freed {decimal(size)}." if yes else f"Add --yes to free these {decimal(size)}."
    result = {"removed": yes, "bytes": size, "kept": found.kept}
    result["unused"] = [{"kind": it.kind, "uri": it.uri, "bytes": it.bytes} for it in found.unused]
    options.show(result, text if found.unused else "There is nothing to remove.", as_json)


def _listed(found: Inventory) -> str:
    """Shards may be many thousands, and their names say nothing."""
    rows, shards = list[tuple[str, str, str]](), collections.Counter[str]()
    for item in found.unused:
        if item.kind == "shards":
            shards.update(folders=1, bytes=item.bytes)
        else:
            rows.append((item.kind, decimal(item.bytes), item.uri))
    if shards:
        rows.append(("shards", decimal(shards["bytes"]), f"{shards['folders']:,} folders"))
    kept = [f"Keeping {what}: {why}." for what, why in found.kept.items()]
    return "\n".join([tabulate(rows, tablefmt="plain"), *kept]).strip()
