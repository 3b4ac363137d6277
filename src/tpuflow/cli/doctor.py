"""`tpuflow doctor`."""

import typer
from tabulate import tabulate

from tpuflow.cli import options
from tpuflow.config.settings_file import load_settings
from tpuflow.config.targets import implied_target
from tpuflow.core.errors import InputError


def doctor_command(
    config: options.Config,
    target: options.Target = "",
    pipeline: options.Pipeline = "train",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Check credentials, storage, quota and the cluster."""
    from tpuflow.backends.doctor import diagnose  # which imports KFP

    settings = load_settings(config, assignments or ())
    findings = diagnose(settings, pipeline, target or implied_target(settings))
    failed = [name for name, found in findings.items() if found.state == "failed"]
    checks = [{"name": name, **found._asdict()} for name, found in findings.items()]
    rows = [(name, found.state, found.text) for name, found in findings.items()]
    text = tabulate(rows, tablefmt="plain", disable_numparse=True)
    options.show({"ok": not failed, "checks": checks}, text, as_json)
    if failed:
        raise typer.Exit(InputError.exit_status)
