"""Finds out what each column holds, from a sample that is spread over the source."""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.components.prepare import images, stretches
from tpuflow.components.prepare.formats.contract import Opened
from tpuflow.components.prepare.remembering import remembered
from tpuflow.components.prepare.sources.contract import Request, Row
from tpuflow.components.prepare.stretches import Stretch
from tpuflow.components.prepare.table.cells import DATE, Cells, cells_of
from tpuflow.core.manifests import Manifest, Record

PLACES, SAMPLE_ROWS, SAMPLE_BYTES = 16, 2**16, 2**24
FREE_TEXT = "a different text in most rows"
_ID_NAME = re.compile(r"id|index|key|uuid|row_?(id|names?)|unnamed:_\d+|_?index_level_\d+_")

Kind = Literal["numbers", "categories", "vector", "image"]


class Profile(Record):
    kind: Kind
    shape: tuple[int, ...] = ()
    unfit: str = ""  # why it is no input unless the settings say so
    stored_as: str  # its Arrow type, serialised
    example: str = ""


class Survey(Manifest):
    FORMAT = "survey"

    columns: dict[str, Profile]
    has_header: bool  # else a field that no row has may just be unknown
    problem: str = ""  # the first row or file that could not be read

    def arrow_type(self, name: str) -> pa.DataType:
        return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self.columns[name].stored_as)))[0].type


def survey(request: Request, every: Sequence[Stretch]) -> Survey:
    places = np.unique(np.linspace(0, len(every) - 1, min(PLACES, len(every))).round().astype(int))
    chosen = [every[place] for place in places]
    about = [stretch.identity for stretch in chosen], request.data.encoding, request.form.packs
    return remembered(request.layout, Survey, about, lambda: _survey(request, chosen))


def _survey(request: Request, chosen: list[Stretch]) -> Survey:
    samples = collections.defaultdict[str, list[Cells]](list)
    headers, problems = list[set[str]](), list[str]()

    def sample(stretch: Stretch, opened: Opened) -> Iterator[None]:
        rows, size = SAMPLE_ROWS // len(chosen), SAMPLE_BYTES // len(chosen)
        for batch in stretches.batches(request, stretch, opened):
            for name, cells in (columns := cells_of(batch)).items():
                samples[name].append(cells)
                size -= cells.values.nbytes
            headers.extend([set(columns)] if batch.has_header else [])
            errors = list(batch.errors.items())[:1]
            problems.extend(f"{stretch.name}:{batch.first + at}: {why}" for at, why in errors)
            if (rows := rows - len(batch)) <= 0 or size <= 0:
                return
            yield

    for stretch in chosen:
        found = stretches.read(request, stretch, functools.partial(sample, stretch))
        problems += [f"{row.id}: {row.error}" for row in found if isinstance(row, Row)]
    columns = {name: _profile(name, sampled) for name, sampled in samples.items()}
    for name, profile in columns.items():
        # A file that shares few columns with the others is a stray one, and has no say.
        if any(
            name not in header and len(header & set(columns)) > len(columns) / 2
            for header in headers
        ):
            columns[name] = profile.model_copy(update={"unfit": "not in every file"})
    return Survey(columns=columns, has_header=bool(headers), problem=next(iter(problems), ""))


def _profile(name: str, sampled: list[Cells]) -> Profile:
    types = {cells.values.type for cells in sampled} - {pa.null()}
    if types == {pa.int64(), pa.float64()}:
        types = {pa.float64()}
    stored_as = pa.schema({"": types.pop() if len(types) == 1 else pa.string()})
    profile = functools.partial(Profile, stored_as=stored_as.serialize().to_pybytes().hex())
    if binary := [cells.values.drop_null() for cells in sampled if cells.is_binary]:
        contents = [value.as_py() for values in binary for value in values[: images.SAMPLE]]
        if any(map(images.is_image, contents[: images.SAMPLE])):
            return profile(kind="image", shape=(*images.usual_size(contents[: images.SAMPLE]), 3))
    if vectors := [cells.values.drop_null() for cells in sampled if cells.is_vector]:
        sizes = collections.Counter(n for v in vectors for n in pc.list_value_length(v).to_pylist())
        [(size, count)] = sizes.most_common(1) or [(0, 0)]
        unfit = "" if size and count > 0.9 * sizes.total() else "lists of different lengths"
        return profile(kind="vector", shape=(max(1, size),), unfit=unfit)
    said = pa.concat_arrays([cells.categories for cells in sampled]).drop_null()
    numbers = np.concatenate([cells.numbers for cells in sampled])
    numbers, words = numbers[~np.isnan(numbers)], sum(int(c.words.sum()) for c in sampled)
    known, distinct = len(numbers) + words, pc.count_distinct(said).as_py()

    def share(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(said, pattern)).as_py() or 0

    # A few words among many different numbers are mistakes, whereas `3+` beside 1 and 2 is none.
    is_numeric = words <= 0.02 * known or (words <= 0.2 * known and len(np.unique(numbers)) > 12)
    is_numeric = is_numeric and share(r"^0\d+$") < 0.01
    reasons = {
        "an id": _ID_NAME.fullmatch(name)
        or (name.endswith("id") and distinct == known > 20 and not share(r"\.")),
        "empty": not known,
        "dates": share(DATE) > 0.9,
        FREE_TEXT: not is_numeric and distinct > max(20, known / 2),
    }
    return profile(
        kind="numbers" if is_numeric else "categories",
        unfit=next((reason for reason, holds in reasons.items() if holds), ""),
        example=said[0].as_py()[-100:] if len(said) else "",
    )
