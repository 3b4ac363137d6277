"""`tpuflow models`: the registry's versions, and which of them is the champion."""

from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.runs.registry import Promotion, Registry

app = typer.Typer(help="List a model's versions, promote one, or roll back.", no_args_is_help=True)


@app.command("list")
def list_command(
    config: options.Config, assignments: options.Assignments = None, as_json: options.Json = False
) -> None:
    """List the versions, oldest first, with where each came from."""
    settings = options.opened(config, assignments)
    registry = Registry.of(settings)
    history, versions = registry.promotions(), registry.versions()
    metrics = {version: registry.metrics(version) for version in versions}
    champion = history[-1].version if history else None
    roles = {found.version: "was champion" for found in history} | {champion: "champion"}
    entries = [
        {"version": version, "uri": registry.uri(version), "champion": version == champion}
        | {"run_id": found.run_id, "step": found.step, "metrics": metrics[version]}
        | found.lineage.model_dump()
        for version, found in versions.items()
    ]
    rows = [
        (
            version,
            found.lineage.created[:16].replace("T", " "),
            ", ".join(f"{name} {value:.4f}" for name, value in metrics[version].items()),
            f"data {found.lineage.data[:8]}",
            f"code {found.lineage.code[:8]}",
            found.lineage.init_from and f"from {found.lineage.init_from}",
            roles.get(version, ""),
        )
        for version, found in versions.items()
    ]
    promotions = [found.model_dump() for found in history]
    options.show_table({"versions": entries, "promotions": promotions}, rows, as_json)


@app.command("promote")
def promote_command(
    config: options.Config,
    version: Annotated[str, typer.Argument(metavar="VERSION", help="As `list` shows it.")],
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Make a version the champion, whatever its metrics."""
    from tpuflow.components.promote.by_hand import promote_version

    settings = options.opened(config, assignments)
    _show(promote_version(settings, version), as_json)


@app.command("rollback")
def rollback_command(
    config: options.Config, assignments: options.Assignments = None, as_json: options.Json = False
) -> None:
    """Make the champion before this one the champion again."""
    from tpuflow.components.promote.by_hand import roll_back

    settings = options.opened(config, assignments)
    _show(roll_back(settings), as_json)


def _show(promotion: Promotion, as_json: bool) -> None:
    options.show(promotion.model_dump(), f"The champion is {promotion.version}", as_json)
