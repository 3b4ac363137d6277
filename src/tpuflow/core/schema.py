"""What prepared rows look like, and what a model must know to read them."""

import math
from typing import Literal

from tpuflow.core.manifests import Record

# Every shard has these columns, and one more for each input.
ID, LABEL, ERROR = "id", "label", "error"
DIGEST = "digest"  # of a row's inputs, to find copies
KEPT = "kept."  # starts the name of a column that is passed through to predictions
TEXT, TARGET = "text", "target"  # what a model of text reads, and what one that translates writes
NUMBERS, CATEGORIES = "(numbers)", "(categories)"  # the inputs that join a table's columns
IDS, ITEM = "(ids)", "(item)"  # a recommender's: the user, the item and other categories
MOLECULE, PLACES = "(molecule)", "(places)"
NO_TARGET = -1

Kind = Literal[
    "image",  # (height, width, channels)
    "numbers",
    "categories",  # as text
    # Rows that pack documents. The last plane numbers each token's document, with 0 for padding.
    "tokens",  # (3, length): the tokens, and the one that follows each or else NO_TARGET
    "maskable",  # (3, length): the tokens, and again those that may be masked or else NO_TARGET
    "sequences",  # (2, length)
    "sentence",  # (2, length): the tokens of a text or of a pair, and 1 or 2 for which, or 0
    # Lists of tokens, no longer than their shape.
    "prompt",  # to go on from
    "passage",  # with its closing tokens
    "ids",  # a hash for each column, or 0 for a missing value
    "name",  # as it was spelled
    "molecule",  # (atoms, fields), as core/molecules.py has them
    "places",  # (residues, 3) in angstroms, or NaN
]
TOKEN_ROWS, TOKEN_LISTS = ("tokens", "maskable", "sequences", "sentence"), ("prompt", "passage")
_DTYPES = {"image": "uint8", "numbers": "float32", "places": "float32", "ids": "uint64"}


class Column(Record):
    """An input with one shape in every row."""

    kind: Kind
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()  # of the columns, where it comes from those of a table
    tokenizer: str = ""  # its fingerprint
    vocabulary: int = 0
    mask_token: int | None = None

    @property
    def dtype(self) -> str:
        return _DTYPES.get(self.kind, "int32")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        """For what is stored as text or as a list, a guess."""
        size = min(self.size, 512) if self.kind in TOKEN_LISTS else self.size
        return size * {"image": 1, "ids": 8, "categories": 16, "name": 16}.get(self.kind, 4)

    def describe(self) -> str:
        if self.kind in TOKEN_ROWS:
            return f"{self.shape[-1]} tokens"
        if self.kind == "molecule":
            return f"a molecule of up to {self.shape[0]} atoms"
        return f"{'x'.join(map(str, self.shape)) or 1} {self.kind}"


class Schema(Record):
    inputs: dict[str, Column]
    label: str = ""  # the name of its column, in a table

    @property
    def tokenizer(self) -> str:
        return self.inputs[TEXT].tokenizer if TEXT in self.inputs else ""

    @property
    def length(self) -> int:
        """The number of tokens in a row, where it is text."""
        return sum(column.shape[-1] for column in self.inputs.values() if column.kind in TOKEN_ROWS)

    def describe(self) -> str:
        return ", ".join(
            column.describe() if column.names or name == PLACES else f"{name} ({column.describe()})"
            for name, column in self.inputs.items()
            if name != ITEM
        )


class Scale(Record):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


class Preprocessing(Record):
    """Travels with a model, so that inference takes the same raw data as training did."""

    row: Schema
    classes: tuple[str, ...]
    # These come from the train split alone.
    scales: dict[str, Scale] = {}  # of each `numbers` input
    quantiles: tuple[tuple[float, ...], ...] = ()  # of each of a table's numbers
    vocabularies: tuple[tuple[str, ...], ...] = ()  # of each of a table's categories
    target: Scale | None = None  # of a label that is a number
    has_chats: bool = False
    id_counts: tuple[int, ...] = ()  # of each column of ids
    most_seen: int = 0  # items, of any one user
    lookups: str = ""  # the fingerprint of tables that are too large to stand here


def input_column(name: str) -> str:
    """The prefix keeps an input called `id` or `label` apart from the columns of those names."""
    return f"input.{name}"
