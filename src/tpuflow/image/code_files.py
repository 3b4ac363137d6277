"""Which files of `--code` go into an image. Whoever can pull the image can read them."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pathspec import GitIgnoreSpec, PathSpec

from tpuflow.core.errors import InputError

MAX_BYTES = 200 * 2**20
REQUIREMENTS = "requirements.txt"
CODE_SUFFIXES = (".py", ".pyi", ".sh")
_PASSWORD = re.compile(r"^[^#\n]*?\w://(?!git@|(\w+:|\$\{\w+\}:)?\$\{\w+\}@)[^/\s]+@", re.M)
GitRules = list[tuple[Path, GitIgnoreSpec]]  # each with its folder, from the outermost


class Selection(NamedTuple):
    files: list[Path]  # relative to the folder
    left_out: list[str]


def select(folder: Path, includes: Sequence[str], storage: str) -> Selection:
    """Code, and what `includes` name. A file's exact path also overrides the ignore files."""
    if not folder.is_dir():
        raise InputError(f"--code: {folder} is not a folder. Name the one that holds your modules.")
    root, patterns = folder.resolve(), [os.path.normpath(each) for each in includes]
    found = dict(_walk(root, root, _outer_rules(root), Path(storage).resolve()))
    docker = _docker_rules(root)
    allowed = [path for path, is_open in found.items() if is_open and not docker.match_file(path)]
    chosen = {p for p in allowed if p.suffix in CODE_SUFFIXES or p == Path(REQUIREMENTS)}
    for pattern in patterns:
        chosen |= _named(root, pattern, allowed)
    if not chosen:
        raise InputError(
            f"--code: {folder} holds no Python or shell file that is not ignored. Name the folder "
            "with your modules, and any other file with --include."
        )
    _check(root, chosen)
    return Selection(sorted(chosen), sorted(map(str, found.keys() - chosen)))


def _walk(root: Path, folder: Path, rules: GitRules, storage: Path) -> Iterator[tuple[Path, bool]]:
    """Yield each file, and each folder that is not entered, with whether it may go in."""
    rules = rules + _git_rules(folder / ".gitignore", folder)
    for path in sorted(folder.iterdir()):
        if path.name in ("__pycache__", ".git"):
            continue
        target = Path(os.path.realpath(path))
        is_open = (
            _is_within_reach(root, path, rules)
            and target != storage
            and path.name != "tpuflow-storage"
            and not (path / "pyvenv.cfg").exists()
        )
        if is_open and path.is_symlink():  # its target must be fit to go in by itself
            is_open = target.suffix == path.suffix and _is_within_reach(root, target, rules)
        if is_open and path.is_dir() and not path.is_symlink():
            yield from _walk(root, path, rules, storage)
        else:
            yield path.relative_to(root), is_open and path.is_file()


def _is_within_reach(root: Path, path: Path, rules: GitRules) -> bool:
    """Hidden files are left out because they often hold secrets, as `.env` does."""
    if not path.is_relative_to(root) or any(p[0] == "." for p in path.relative_to(root).parts):
        return False
    return not _is_ignored(path, rules)


def _is_ignored(path: Path, rules: GitRules) -> bool:
    for folder, spec in reversed(rules):  # the innermost file that speaks of it decides
        if path.is_relative_to(folder):
            name = path.relative_to(folder).as_posix() + "/" * path.is_dir()
            if (ignored := spec.check_file(name).include) is not None:
                return ignored
    return False


def _outer_rules(root: Path) -> GitRules:
    """Those of the repository around the folder, but for any that ignore the folder itself."""
    top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    rules = _git_rules(top / ".git/info/exclude", top)
    for folder in reversed(root.parents):
        if folder.is_relative_to(top):
            rules += _git_rules(folder / ".gitignore", folder)
    return [rule for rule in rules if rule[0] == root or not _is_ignored(root, [rule])]


def _git_rules(file: Path, folder: Path) -> GitRules:
    return [(folder, GitIgnoreSpec.from_lines(_lines(file)))] if file.is_file() else []


def _docker_rules(root: Path) -> PathSpec:
    """Unlike Git's, each of Docker's patterns starts at the top."""
    files = (root / name for name in (".dockerignore", ".containerignore"))
    lines = (line.strip() for file in files if file.is_file() for line in _lines(file))
    return PathSpec.from_lines(
        "gitignore",
        [
            f"{'!' * (line[0] == '!')}/{os.path.normpath(line.lstrip('!')).lstrip('/')}"
            for line in lines
            if line and line[0] != "#"
        ],
    )


def _lines(file: Path) -> list[str]:
    return file.read_text("utf-8-sig", "surrogateescape").splitlines()


def _named(root: Path, pattern: str, allowed: Sequence[Path]) -> set[Path]:
    if os.path.isabs(pattern) or pattern.split("/")[0] == "..":
        raise InputError(f"--include: {pattern} is outside --code. Write a path within it.")
    if (root / pattern).is_file():
        return {Path(pattern)}
    spec = GitIgnoreSpec.from_lines(["*" if pattern == "." else pattern])
    if not (matched := {path for path in allowed if spec.match_file(path)}):
        raise InputError(
            f"--include: {pattern} matches no file in {root} that is not hidden or ignored. "
            "Correct it, or name such a file by its exact path."
        )
    return matched


def _check(root: Path, chosen: set[Path]) -> None:
    if sum((root / path).stat().st_size for path in chosen) > MAX_BYTES:
        raise InputError(
            f"--code: over {MAX_BYTES >> 20} MiB would go into the image. Include less, and keep "
            "data in storage."
        )
    if Path(REQUIREMENTS) in chosen and _PASSWORD.search("\n".join(_lines(root / REQUIREMENTS))):
        raise InputError(
            f"--code: {REQUIREMENTS} has a password or token in an address, which would be pushed "
            "with the image. Take it out, and install that package in a --base image."
        )
