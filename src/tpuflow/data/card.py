"""The data card: what a person should know about a dataset before trusting a model of it."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tpuflow.config.dates import Window
from tpuflow.config.settings import SPLITS
from tpuflow.core import columns
from tpuflow.core.mixing import permutation
from tpuflow.core.schema import (
    CATEGORIES,
    ID,
    IDS,
    NUMBERS,
    TEXT,
    Preprocessing,
    input_column,
    source_of,
)
from tpuflow.data.blocks import Blocks, Sample
from tpuflow.data.sources.contract import Contents
from tpuflow.runs.dataset import Card, Splitting

SHOWN_CLASSES, STRANGE_ROWS = 100, 10_000
MAX_IDS = 200_000  # that are searched for one that repeats


def make_card(
    preprocessing: Preprocessing,
    sample: pa.Table,
    labels: Mapping[str, Counter[str]],
) -> Card:
    shown = [name for name, _ in sum(labels.values(), Counter[str]()).most_common(SHOWN_CLASSES)]
    sides = dict.fromkeys(preprocessing.row.user_features, ", of the user")
    sides |= dict.fromkeys(preprocessing.row.item_features, ", of the item")
    return Card(
        classes={s: {n: labels[s][n] for n in shown} for s in SPLITS if s in labels and shown},
        columns={
            name: it + sides.get(name, "") for name, it in sorted(_columns(preprocessing, sample))
        },
    )


def repeated_id(blocks: Blocks) -> str:
    """Among rows from all over the split, in whole blocks, since repeats are often neighbours."""
    order = permutation(len(blocks.sizes))
    chosen = order[: 1 + np.searchsorted(np.cumsum(blocks.sizes[order]), MAX_IDS)].tolist()
    counts = pc.value_counts(pa.concat_tables(blocks.read(b, [ID]) for b in chosen)[ID])
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    return repeated[0].as_py() if len(repeated) else ""


def strange_columns(model: Preprocessing, rows: Blocks) -> list[str]:
    """Return a warning for each column in which the model knows few of the categories."""
    if not (column := model.row.inputs.get(CATEGORIES)):
        return []
    sample, found = Sample(rows, STRANGE_ROWS).whole([input_column(CATEGORIES)]), []
    values = columns.categories(sample, CATEGORIES)
    for name, known, cells in zip(column.names, model.vocabularies, values, strict=True):
        strange = (given := cells.drop_null()).filter(
            pc.invert(pc.is_in(given, pa.array(known, "string")))
        )
        if len(strange) > len(given) / 2 and source_of(name) == name:
            found.append(
                f"{len(strange) / len(given):.0%} of the values of {name}, such as "
                f"{strange[0].as_py()!r:.40}, were not in training, and add nothing to a prediction"
            )
    return found


def _columns(preprocessing: Preprocessing, sample: pa.Table) -> Iterator[tuple[str, str]]:
    def lacking(share: float) -> str:
        return f", {share:.1%} missing" if share else ""

    if (column := preprocessing.row.inputs.get(TEXT)) and column.kind == "sentence":
        cut = (columns.to_numpy(sample, TEXT, column)[:, 1, -1] > 0).mean()
        yield (
            ", ".join(column.names),
            f"text, of which {cut:.1%} fills data.length and is cut there",
        )
    if column := preprocessing.row.inputs.get(IDS):
        for name, count in zip(column.names, preprocessing.id_counts, strict=True):
            yield name, f"{count:,} ids"
    if column := preprocessing.row.inputs.get(NUMBERS):
        shares = 1 - np.isfinite(columns.to_numpy(sample, NUMBERS, column)).mean(0)
        for name, edges, share in zip(column.names, preprocessing.quantiles, shares, strict=True):
            column_schema = preprocessing.table.columns.get(name) if preprocessing.table else None
            offset, digits = (
                (column_schema.offset, 15) if column_schema and column_schema.offset else (0, 6)
            )
            low, high = (f"{edge + offset:.{digits}g}" for edge in (edges[0], edges[-1]))
            yield name, f"numbers from {low} to {high}{lacking(share)}"
    if column := preprocessing.row.inputs.get(CATEGORIES):
        found = zip(preprocessing.vocabularies, columns.categories(sample, CATEGORIES), strict=True)
        for name, (vocabulary, values) in zip(column.names, found, strict=True):
            yield name, f"{len(vocabulary):,} categories{lacking(values.null_count / len(values))}"


def how_split(contents: Contents, splitting: Splitting, window: Window | None) -> str:
    given = sorted({part.split for part in contents.parts} - {"train"})
    together = {
        "group": f"rows of one {contents.group}",
        "family": "rows of one scaffold, or one user and item",
    }
    sentences = {
        f"Rows are those {window}.": window and window.first,
        f"The source gives {' and '.join(given)}.": given,
        f"The newest rows by {contents.time} are held out.": contents.time,
        "Rows repeat by chance, and are split one by one.": splitting.by_chance,
        "Copies share a split.": not splitting.by_chance,
        f"Also kept together: {together.get(contents.key_kind, 'rows of one id')}.": (
            splitting.keys_are_groups
        ),
        f"Rows are weighted by {contents.weight}.": contents.weight,
    }
    return " ".join(sentence for sentence, holds in sentences.items() if holds)
