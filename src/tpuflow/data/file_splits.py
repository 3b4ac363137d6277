"""Tells the split of each data file from its name, as `train/`, or `test-01.jsonl`."""

import posixpath
import re
from collections.abc import Sequence

from tpuflow.core.errors import InputError, suggest
from tpuflow.data.formats import format_name
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Request
from tpuflow.data.splitting.names import USUAL_NAMES, usual_split, words_in
from tpuflow.runs.dataset import UNSPLIT
from tpuflow.runs.listing import Listed, read_listing

SPLIT_KEYS = ("split", "subset", "set", "dataset", "data_split")
MAX_NAMED_TOPS = 20
_PLAIN_WORDS = {"set", "data", "of", *(word for words in USUAL_NAMES.values() for word in words)}
_ABOUT = re.compile(
    r"(readme|licen[cs]e|dataset_(info|infos|dict)|sample_?submission)(\.\w+)?", re.IGNORECASE
)


def by_split(request: Request, files: Sequence[Listed]) -> dict[str, list[Listed]]:
    """Files that describe the data, and those of no split that is read, are left out."""
    files = [file for file in files if not _ABOUT.fullmatch(file.path)] or files
    if not files:
        return {}
    if request.is_one_split:
        return {"train": list(files)}
    common = posixpath.commonpath([posixpath.dirname(file.path) for file in files])
    shared = len(f"{common}/".lstrip("/"))

    paths = {file.path for file in files}
    packed = (path for path in paths if format_name(path) == format_name(path.rpartition(".")[0]))
    if twice := next((path for path in packed if path.rpartition(".")[0] in paths), ""):
        raise InputError(
            f"{request.key}: {twice} is there unpacked too. Remove one, or use a glob."
        )
    inner = [path[shared:].split("/") for path in paths]
    # As in `2024-01/train.csv` beside `2024-02/test.csv`.
    is_deep = not any(name for _, name in request.data.splits) and not request.predicting
    is_corpus = request.processor.packs and len({names[0] for names in inner}) > MAX_NAMED_TOPS

    def split_of(name: str, is_deep: bool = False) -> str:
        """Among a corpus's many files, `unit_test.md` is no split. Nor is `group=test`."""
        key, is_partition, _ = name.partition("=")
        if is_partition and plain_name(key) not in SPLIT_KEYS:
            return ""
        is_plain = not is_deep and words_in(name.partition(".")[0]) <= _PLAIN_WORDS
        return usual_split(name) if is_plain or not is_corpus else ""

    is_deep = is_deep and not any(split_of(names[0]) for names in inner)

    def top(file: Listed) -> str:
        names = file.path[shared:].split("/")
        return next((name for name in names if is_deep and split_of(name, is_deep=True)), names[0])

    tops = sorted(set(map(top, files)))
    chosen = _named(request, tops)
    if request.predicting:
        chosen = chosen or dict.fromkeys(tops, UNSPLIT)
    else:
        rest = {top: split_of(top) for top in tops if top not in chosen}
        chosen |= _usual(request, rest, set(chosen.values()))
    splits: dict[str, list[Listed]] = {}
    for file in files:
        if split := chosen.get(top(file)):
            splits.setdefault(split, []).append(file)
    return {split: unseen(request, found) for split, found in splits.items()}


def unseen(request: Request, files: Sequence[Listed]) -> list[Listed]:
    seen = {file[:2] for file in read_listing(request.layout, request.seen)} if request.seen else ()
    return [file for file in files if file[:2] not in seen]


def _named(request: Request, tops: list[str]) -> dict[str, str]:
    named = [(UNSPLIT, request.split)] if request.predicting else list(request.data.splits)
    chosen: dict[str, str] = {}
    for split, name in named:
        if not name:
            continue
        key = "predict.split" if request.predicting else f"data.splits.{split}"
        found = [top for top in tops if name in (top, top.partition(".")[0])]
        found = found or [top for top in tops if name in words_in(top)]
        if not found or found[0] in chosen:
            why = "is in another split" if found else f"is not in {request.location}"
            raise InputError(f"{key}: {name!r} {why}. {suggest(name, tops[:1000])}")
        chosen |= dict.fromkeys(found, split)
    return chosen


def _usual(request: Request, tops: dict[str, str], named: set[str]) -> dict[str, str]:
    """`tops` has the split that each name suggests. One that suggests none is trained on."""
    usual = {top: split for top, split in tops.items() if split}
    others = [top for top in tops if top not in usual]
    free = {top: split for top, split in usual.items() if split not in named}
    if "train" in named or ("train" in usual.values() and (named or not others)):
        return free
    if len(tops) == 1:
        return dict.fromkeys(tops, "train")
    if "train" in usual.values() and len(others) <= len(usual):
        raise InputError(
            f"{request.key}: {request.location} has splits beside {others[0]!r}. Move that "
            "out, or name what to use in data.splits, as in {train: train, test: test}."
        )
    return free | dict.fromkeys(others, "train") if others else dict.fromkeys(tops, "train")
