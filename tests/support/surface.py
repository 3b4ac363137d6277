"""Lists what users' programs may rely on. `python -m support.surface` adds it to surface.txt."""

import dataclasses
import inspect
from pathlib import Path

import typer.main

import tpuflow
import tpuflow.components
import tpuflow.models
from tpuflow.cli.main import app
from tpuflow.config import reference, run_form
from tpuflow.config.settings import Settings
from tpuflow.runs.summary import Summary

RELEASED = Path(__file__).parents[1] / "surface.txt"


def commands(command=None, name="tpuflow"):
    """Yield each command's words, and the command."""
    command = command or typer.main.get_command(app)
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{name} {word}")


def surface():
    """A line for each thing that could break a program by going. Adding things breaks none."""
    lines = {f"setting {key}" for key, _, _ in reference.described(Settings)}
    lines |= {
        f"form {name} {field}" for name, fields in run_form.FIELDS.items() for field in fields
    }
    lines |= {f"result {field}" for field in Summary.model_fields}
    for name, command in commands():
        lines |= {f"command {name} {word}" for p in command.params for word in p.opts}
    for name, component in vars(tpuflow.components.load("image")).items():
        spec = component.component_spec
        lines |= {f"component {name} {port}" for port in [*spec.inputs, *(spec.outputs or ())]}
    for name in tpuflow.__all__:
        lines |= set(_python(name, getattr(tpuflow, name)))
    lines |= {f"python models.{name}" for name in tpuflow.models.__all__}
    for module in (tpuflow.components, tpuflow.pipelines):
        for name in module.__all__:
            lines |= set(
                _python(f"{module.__name__.removeprefix('tpuflow.')}.{name}", getattr(module, name))
            )
    return lines


def _python(name, found):
    yield f"python {name}"
    if inspect.isfunction(found):
        names = (each for each in inspect.signature(found).parameters if each != "self")
        yield from (f"python {name} {place} {each}" for place, each in enumerate(names))
    elif inspect.isclass(found):
        fields = dataclasses.fields(found) if dataclasses.is_dataclass(found) else ()
        yield from (f"python {name}.{field.name}" for field in fields)
        for member, inner in vars(found).items():
            if member[0] != "_" or (name, member) == ("Client", "__init__"):
                yield from _python(f"{name}.{member}", inner)


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines() if RELEASED.exists() else ()
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
