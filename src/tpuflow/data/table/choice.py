"""Chooses a table's label and inputs, from the settings and a survey of its columns."""

from collections.abc import Iterable, Sequence

from tpuflow.core.errors import InputError, suggest
from tpuflow.core.schema import CATEGORIES, NUMBERS, Column, Schema, source_of
from tpuflow.data import images
from tpuflow.data.formats.contract import plain_name
from tpuflow.data.sources.contract import Request
from tpuflow.data.table import dates
from tpuflow.data.table.survey import DATES, FREE_TEXT, Profile, Survey

USUAL_LABELS = ("label", "target", "class", "image/class/label")
MAX_SHOWN = 40


def known_column(key: str, name: str, columns: Iterable[str]) -> str:
    if plain_name(name) not in (columns := list(columns)):
        hint = suggest(name, columns)
        raise InputError(f"{key}: there is no column {name!r:.80}. {hint:.{40 * MAX_SHOWN}}")
    return plain_name(name)


def label_column(named: str, columns: Sequence[str]) -> str:
    if named:
        return known_column("data.label", named, columns)
    if found := next((name for name in USUAL_LABELS if name in columns), ""):
        return found
    raise InputError(
        f"data.label: name the column to learn, of {', '.join(columns[:MAX_SHOWN]):.2000}. "
        "The first row must hold the columns' names."
    )


def label_of(request: Request, survey: Survey) -> str:
    return label_column(request.data.label, list(survey.columns)) if request.has_labels else ""


def text_column(request: Request, survey: Survey, usual: Sequence[str], what: str) -> str:
    """The one that `data.text` names, one with a usual name, or else the only one of free text."""
    if request.data.text:
        return known_column("data.text", request.data.text, survey.columns)
    free = [name for name, profile in survey.columns.items() if profile.unfit == FREE_TEXT]
    unread = set(map(plain_name, (request.data.id, *request.data.ignore)))
    free = [name for name in free if name not in unread]
    if found := [name for name in usual if name in survey.columns] or (
        free if len(free) == 1 else []
    ):
        return found[0]
    shown = ", ".join(list(survey.columns)[:MAX_SHOWN])
    raise InputError(f"data.text: name the column that holds {what}, of {shown:.2000}.")


def others(request: Request, survey: Survey, used: Sequence[str], why: str) -> dict[str, str]:
    """The columns that a model of one input leaves out, unasked."""
    ignored = [known_column("data.ignore", name, survey.columns) for name in request.data.ignore]
    named = {*used, *ignored, plain_name(request.data.id)}
    return {name: why for name in survey.columns if name not in named}


def choose(request: Request, survey: Survey) -> tuple[Schema, dict[str, str]]:
    """Return the inputs, and why each other column is left out."""
    data, profiles = request.data, survey.columns

    def named(key: str) -> set[str]:
        return {known_column(f"data.{key}", name, profiles) for name in getattr(data, key)}

    label, categories, ignored = (
        label_of(request, survey),
        named("categories"),
        named("ignore"),
    )
    if label in (asked := named("input")):
        raise InputError(f"data.input: {label!r} is the label. Leave it out.")
    others = [n for n in sorted(profiles) if n not in (label, plain_name(data.id), *ignored)]
    pictures = [name for name in others if profiles[name].kind == "image"]
    left_out = {
        name: why
        for name in others
        if not asked and name not in (*categories, *pictures)
        if (why := "beside an image" if pictures else _unfit(name, profiles[name], label))
    }
    chosen = sorted(asked - ignored) or [name for name in others if name not in left_out]
    paths = [name for name in chosen or others if images.has_suffix(profiles[name].example)]
    if paths and len(chosen) <= 1:
        raise InputError(
            f"{request.key}: the column {paths[0]!r} names images. Give the folder that holds "
            "both them and this table."
        )
    if not chosen:
        found = "; ".join(f"{name} ({why})" for name, why in list(left_out.items())[:MAX_SHOWN])
        raise InputError(
            f"data.input: no column is fit to learn from: {found or 'there is only the label'}. "
            "Name columns of numbers or categories, or use bert for text, or gnn for molecules."
        )
    kinds = {name: "categories" if name in categories else profiles[name].kind for name in chosen}
    inputs = {}
    dated = [name for name in chosen if profiles[name].unfit == DATES and name not in categories]
    groups = (NUMBERS, "numbers", dates.NUMBERS), (CATEGORIES, "categories", dates.CATEGORIES)
    for group, kind, parts in groups:
        plain = [name for name in chosen if kinds[name] == kind and name not in dated]
        if names := (*plain, *(part for name in dated for part in dates.named(name, parts))):
            inputs[group] = Column(kind=kind, shape=(len(names),), names=names)  # type: ignore[arg-type]
    for name in chosen:
        shape, side = profiles[name].shape, data.image_size
        if kinds[name] == "image":
            inputs[name] = images.column_for(request, (side, side, 3) if side else shape)
        elif kinds[name] == "vector":
            inputs[name] = Column(kind="numbers", shape=shape)
    return Schema(inputs=inputs, label=label), left_out


def _unfit(name: str, profile: Profile, label: str) -> str:
    if not label and name in USUAL_LABELS:  # a task that has no labels must not get them as input
        return "named like a label"
    if profile.unfit == DATES:
        return "one date in all rows" if profile.is_constant else ""
    return profile.unfit


def sources_of(request: Request, survey: Survey, row: Schema) -> dict[str, tuple[str, ...]]:
    """Return the columns that make each input, or refuse a table that lacks some."""
    pictures = [name for name, profile in survey.columns.items() if profile.kind == "image"]
    sources = {}
    for name, column in row.inputs.items():
        is_lone_image = column.kind == "image" and len(pictures) == 1  # which may have any name
        sources[name] = column.names or ((pictures[0] if is_lone_image else plain_name(name)),)
    read = dict.fromkeys(source_of(name) for names in sources.values() for name in names)
    needed = [name for name in read if name not in row.optional]
    missing = [name for name in needed if name not in survey.columns]
    # Records may leave out what they do not know. The processor tells that from a renamed field.
    if missing and survey.columns and (survey.has_header or len(missing) == len(needed)):
        raise InputError(
            f"{request.key}: {request.location} has no column {', '.join(missing[:MAX_SHOWN])}, "
            f"which the model reads. It has {', '.join(list(survey.columns)[:MAX_SHOWN]):.2000}. "
            "Give it data like that it was trained on."
        )
    return sources
