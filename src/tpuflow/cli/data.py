"""`tpuflow data`."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from tpuflow.cli import options

app = typer.Typer(help="Look at the data before training on it.", no_args_is_help=True)
OPENS, CLOSES = "\u27e6", "\u27e7"


@app.command("show")
def show_command(
    config: options.Config,
    rows: Annotated[int, typer.Option(min=1, max=100_000, help="How many.")] = 5,
    date: options.Date = "",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Print the first rows as the model gets them, with the learnt spans marked."""
    settings = options.opened(config, assignments, reads_sources=True)
    from tpuflow.preflight.sketching import sample_rows  # which imports JAX

    with contextlib.redirect_stdout(sys.stderr):  # where TFDS would print
        shown, rejected = sample_rows(settings, rows, date)
    texts = [*map(_as_text, shown), *(f"{name} is rejected: {why}" for name, why in rejected)]
    if any("pieces" in row for row in shown):
        texts.append(f"What stands between {OPENS} and {CLOSES} is learnt.")
    result = {"rows": shown, "rejected": [{"id": name, "error": why} for name, why in rejected]}
    options.show(result, "" if as_json else "\n\n".join(texts), as_json)


def _as_text(row: Mapping[str, Any]) -> str:
    if "pieces" not in row:
        values = row["inputs"] | {key: row[key] for key in ("text", "label") if row.get(key)}
        lines = (f"\n  {name}: {value}" for name, value in values.items())
        return f"--- {row['id']} ({row['split']}){''.join(lines)}"
    marked = (
        f"{OPENS}{text}{CLOSES}" + f"(weight {weight:g})" * (weight != 1) if weight else text
        for text, weight in (piece.values() for piece in row["pieces"])
    )
    return f"--- {row['id']} ({row['split']}, {row['tokens']:,} tokens)\n{''.join(marked)}"
