"""Finds out what each column holds, from a sample that is spread over the source."""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.core.manifests import Manifest, Record
from tpuflow.core.schema import ColumnSchema, TableSchema
from tpuflow.data import images
from tpuflow.data.file_splits import SPLIT_KEYS
from tpuflow.data.folder_formats import partitions
from tpuflow.data.memo import remembered
from tpuflow.data.sources.contract import Facts, InputSplit, Records, Request, Row, join_facts
from tpuflow.data.splitting.names import usual_split
from tpuflow.data.table.cells import DATE, Cells, cells_of
from tpuflow.data.table.fitting import column_schema

PLACES, SAMPLE_ROWS, SAMPLE_BYTES = 16, 2**16, 2**24
FREE_TEXT, NOT_IN_EVERY_FILE = "a different text in most rows", "not in every file"
DATES, FOLDER = "dates", "names a folder"
TELLING_ROWS = 20  # records, of which none having a field means that their file lacks it
_ID_NAME = re.compile(r"id|uuid|row_?(id|names?)|unnamed:_\d+|_?index_level_\d+_")
# These are ids only if no two rows have one value: a UV index, or a song's key, is none.
_UNIQUE_ID_NAME = re.compile(
    r"index|key|.*[\W_]id|(account|client|customer|employee|item|member|order|passenger|patient"
    r"|product|record|sample|session|transaction|user|gu|uu)id"
)

Kind = Literal["numbers", "categories", "vector", "image"]


class Profile(Record):
    kind: Kind
    shape: tuple[int, ...] = ()
    unfit: str = ""  # why it is no input unless the settings say so
    stored_as: str  # its Arrow type, serialised
    example: str = ""
    read_as: ColumnSchema = ColumnSchema()
    is_dense: bool = True  # whether most rows of the files that have it give a value
    is_constant: bool = False
    is_prose: bool = False  # whether most of its values have several words


class Survey(Manifest):
    FORMAT = "survey"

    columns: dict[str, Profile]
    has_header: bool  # else a field that no row has may just be unknown
    problem: str = ""  # the first row or file that could not be read
    has_records: bool = False  # which may leave fields out
    is_typed: bool = False  # whether no file is CSV, where every cell is text
    facts: Facts = {}

    def arrow_type(self, name: str) -> pa.DataType:
        return pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(self.columns[name].stored_as)))[0].type


def survey(request: Request, every: Sequence[InputSplit]) -> Survey:
    places = np.unique(np.linspace(0, len(every) - 1, min(PLACES, len(every))).round().astype(int))
    chosen = [every[place] for place in places]
    about = [input_split.identity for input_split in chosen], request.reading, request.data.missing
    return remembered(request.layout, Survey, about, lambda: _survey(request, chosen))


def _survey(request: Request, chosen: list[InputSplit]) -> Survey:
    samples = collections.defaultdict[str, list[Cells]](list)
    headers, problems, separators = list[set[str]](), list[str](), set[str]()
    facts, kinds, table = Facts(), set[bool](), TableSchema(missing=request.data.missing)

    def sample(input_split: InputSplit, records: Records) -> Iterator[None]:
        rows, size = SAMPLE_ROWS // len(chosen), SAMPLE_BYTES // len(chosen)
        for batch in records.batches:
            for name, cells in (columns := cells_of(batch, table)).items():
                join_facts(facts, {name: cells.facts(batch.separator)})
                samples[name].append(cells)
                size -= cells.values.nbytes
            headers.extend([set(columns)] if batch.has_header or len(batch) >= TELLING_ROWS else [])
            kinds.add(batch.has_header)
            separators.add(batch.separator)
            errors = list(batch.errors.items())[:1]
            problems.extend(f"{input_split.name}:{batch.first + at}: {why}" for at, why in errors)
            if (rows := rows - len(batch)) <= 0 or size <= 0:
                return
            yield

    for input_split in chosen:
        found = input_split.read(request, functools.partial(sample, input_split))
        problems += [f"{row.id}: {row.error}" for row in found if isinstance(row, Row)]
    rows = max(
        (sum(len(cells.values) for cells in of_column) for of_column in samples.values()), default=0
    )
    is_typed = separators == {""}
    table = table.model_copy(update={"is_typed": is_typed})
    with ThreadPoolExecutor(4) as pool:
        profiles = pool.map(lambda name: _profile(name, samples[name], table, rows), samples)
        columns = dict(zip(samples, profiles, strict=True))
    above = (folder for input_split in chosen for folder in input_split.name.split("/")[:-1])
    folders = request.partitions | partitions(above)
    for name, profile in columns.items():
        if profile.kind == "image":
            contents = (value.as_py() for value in samples[name][0].values[: images.SAMPLE])
            join_facts(facts, images.depths_of(contents))
        if name in request.partitions or (name in SPLIT_KEYS and usual_split(profile.example)):
            columns[name] = profile.model_copy(update={"unfit": profile.unfit or FOLDER})
        if profile.unfit == DATES and name in folders:
            columns[name] = profile.model_copy(update={"unfit": FOLDER})
        # A file that shares few columns with the others is a stray one, and has no say.
        if any(
            name not in header and len(header & set(columns)) > len(columns) / 2
            for header in headers
        ) and (True in kinds or profile.is_dense):
            columns[name] = profile.model_copy(update={"unfit": NOT_IN_EVERY_FILE})
    return Survey(
        columns=columns,
        has_header=True in kinds,
        problem=next(iter(problems), ""),
        has_records=False in kinds,
        is_typed=is_typed,
        facts={name: of_column for name, of_column in facts.items() if of_column},
    )


def _profile(name: str, sampled: list[Cells], table: TableSchema, rows: int) -> Profile:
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
    known, distinct = len(numbers) + words, len(pc.unique(said))

    def share(pattern: str) -> float:
        return (
            pc.mean(pc.match_substring_regex(said[:: 1 + len(said) // 4096], pattern)).as_py() or 0
        )

    # A few words among many different numbers are mistakes, whereas `3+` beside 1 and 2 is none.
    is_numeric = words <= 0.02 * known or (words <= 0.2 * known and len(np.unique(numbers)) > 12)
    is_numeric = is_numeric and share(r"^0\d+$") < 0.01
    if table.is_typed and not is_numeric:
        typed = (Cells(cells.values, table=table).categories for cells in sampled)
        said = pa.concat_arrays(list(typed)).drop_null()
    are_unique = distinct == known > 20 and not share(r"\.")
    are_serial = are_unique and len(numbers) > 0 and np.ptp(numbers) < 1.1 * len(numbers)
    reasons = {
        "an id": _ID_NAME.fullmatch(name)
        or (are_unique and _UNIQUE_ID_NAME.fullmatch(name))
        or (are_serial and name.endswith("id") and not name.endswith(("paid", "bid"))),
        "empty": not known,
        DATES: share(DATE) > 0.9,
        FREE_TEXT: not is_numeric and distinct > max(20, known / 2),
    }
    return profile(
        kind="numbers" if is_numeric else "categories",
        unfit=next((reason for reason, holds in reasons.items() if holds), ""),
        example=said[0].as_py()[-100:] if len(said) else "",
        read_as=column_schema(sampled, said, numbers, rows),
        is_constant=distinct == 1 and len(said) == rows,
        is_prose=not is_numeric and share(r"\pL\S*\s+\S*\pL") > 0.5,
        is_dense=len(said) > 0.5 * sum(len(cells.values) for cells in sampled),
    )
