"""`tpuflow models`: the registry's versions, and which of them is the champion."""

from typing import Annotated

import typer

from tpuflow.cli import options
from tpuflow.config.settings import Settings
from tpuflow.runs.registry import Promotion, Registry

app = typer.Typer(help="List versions, and choose and deploy the champion.", no_args_is_help=True)
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record.")]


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
    roles: dict[str | None, str] = {v: "candidate" for v in versions if registry.candidate(v)}
    roles |= {found.version: "was champion" for found in history} | {champion: "champion"}
    entries = [
        {"version": version, "uri": registry.uri(version), "champion": version == champion}
        | {"candidate": roles.get(version) == "candidate"}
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
    reason: Reason = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Approve a candidate, or make any version the champion, whatever its metrics."""
    from tpuflow.components.promote.by_hand import promote_version

    settings = _pinned(options.opened(config, assignments))
    _show(promote_version(settings, version, reason), as_json)


@app.command("rollback")
def rollback_command(
    config: options.Config,
    reason: Reason = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Make the champion before this one the champion again."""
    from tpuflow.components.promote.by_hand import roll_back

    settings = _pinned(options.opened(config, assignments))
    _show(roll_back(settings, reason), as_json)


@app.command("retire")
def retire_command(
    config: options.Config,
    reason: Reason = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Leave no champion, as when the data has changed so that it cannot be compared with."""
    from tpuflow.components.promote.by_hand import retire

    _show(retire(options.opened(config, assignments), reason), as_json)


@app.command("deploy")
def deploy_command(
    config: options.Config,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the manifest, and do not apply it.")
    ] = False,
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Deploy the champion with today's settings and image, as after a deployment has failed."""
    from tpuflow.components.promote.by_hand import deploy, manifest

    settings = _pinned(options.opened(config, assignments))
    if dry_run:
        options.show_document(manifest(settings), as_json)
    else:
        _show(deploy(settings), as_json)


@app.command("history")
def history_command(
    config: options.Config, assignments: options.Assignments = None, as_json: options.Json = False
) -> None:
    """List the promotions, oldest first: when, by whom and why."""
    history = Registry.of(options.opened(config, assignments)).promotions()
    rows = [(it.time, it.version or "(no champion)", it.by, it.reason) for it in history]
    options.show_table({"promotions": [it.model_dump() for it in history]}, rows, as_json)


def _pinned(settings: Settings) -> Settings:
    """With the image's digest, as a submitted run has it."""
    if not settings.deploy.to or not settings.image or "@" in settings.image:
        return settings
    from tpuflow.backends.doctor.images import pinned_image

    return settings.model_copy(update={"image": pinned_image(settings)})


def _show(promotion: Promotion, as_json: bool) -> None:
    said = f"The champion is {promotion.version}" if promotion.version else "There is no champion"
    options.show(promotion.model_dump(), said, as_json)
