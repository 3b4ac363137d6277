"""Builds the image from the installed package, so that it holds the version that compiles."""

import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tpuflow
from tpuflow.core import progress
from tpuflow.core.errors import InputError, TpuflowError, suggest
from tpuflow.image import code_files

VARIANTS = ("tpu", "cpu", "gpu")
BUILDERS = ("docker", "podman", "buildah")
NAMES_SHOWN = 30
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:-]*(/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]{0,127})?")
_NOT_CODE = shutil.ignore_patterns(".*", "__pycache__", "*.pyc", "tpuflow-storage")


class Code(NamedTuple):
    folder: Path
    includes: Sequence[str] = ()
    storage: str = "tpuflow-storage"


def build_image(
    tag: str, variant: str, code: Code | None, builder: str, extra: Sequence[str], push: bool
) -> None:
    if variant not in VARIANTS:
        raise InputError(f"--variant: there is no {variant!r:.80}. {suggest(variant, VARIANTS)}")
    if not _REFERENCE.fullmatch(tag):
        raise InputError(
            f"image: cannot build {tag!r:.200}. Give a name and a tag, as in "
            "registry.example.com/tpuflow:1."
        )
    with tempfile.TemporaryDirectory(prefix="tpuflow-image-") as folder:
        write_context(Path(folder), code)
        tool = _choose(builder)
        options = ["--platform=linux/amd64", f"--build-arg=VARIANT={variant}", *extra]
        _run(tool, "build", *options, "--tag", tag, folder)
    if push:
        _run(tool, "push", tag)


def write_context(folder: Path, code: Code | None) -> None:
    shutil.copytree(tpuflow.__path__[0], folder / "tpuflow", ignore=_NOT_CODE)
    shutil.copy(folder / "tpuflow/image/Dockerfile", folder)
    (folder / "code").mkdir()
    if code:
        _copy_code(code, folder / "code")
    (folder / "code/requirements.txt").touch()
    for path in folder.rglob("*"):  # whatever the umask, the image's user must read them
        path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)


def _copy_code(code: Code, target: Path) -> None:
    files, left_out = code_files.select(*code)
    for path in files:
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(code.folder / path, target / path)
    progress.note(f"Into the image: {_some(list(map(str, files)))}")
    if left_out:
        progress.note(f"Left out, unless --include names them: {_some(left_out)}")


def _some(names: Sequence[str]) -> str:
    more = f", and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
    return progress.printable(", ".join(names[:NAMES_SHOWN])) + more


def _choose(builder: str) -> str:
    if builder and builder not in BUILDERS:
        raise InputError(f"--builder: there is no {builder!r:.80}. {suggest(builder, BUILDERS)}")
    candidates = [builder] if builder else BUILDERS
    for tool in filter(shutil.which, candidates):
        # Docker's client may be there with no engine behind it.
        if builder or not subprocess.run([tool, "info"], capture_output=True).returncode:
            return tool
    raise InputError(f"Building an image needs {' or '.join(candidates)}. Install or start it.")


def _run(tool: str, verb: str, *arguments: str) -> None:
    if subprocess.run([tool, verb, *arguments], stdout=sys.stderr).returncode:
        hint = f" If it was refused, sign in with `{tool} login`." if verb == "push" else ""
        raise TpuflowError(f"`{tool} {verb}` failed, for the reason above.{hint}")
