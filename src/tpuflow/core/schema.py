"""What prepared rows look like, and what a model must know to read them."""

import math
from typing import Literal

from pydantic import JsonValue

from tpuflow.core.manifests import Record

# Every shard has these columns, and one more for each input.
ID, LABEL, ERROR = "id", "label", "error"
DIGEST = "digest"  # of a row's inputs, as a model reads them
KEY, CONTENT = "key", "content"  # the hashes that decided its split. Lists, where it is packed
WEIGHT = "weight"  # only where rows are weighted
REQUEST = "request"  # of a prompt: JSON with its own options, if it has any
KEPT = "kept."  # starts the name of a column that is passed through to predictions
TEXT, TARGET = "text", "target"  # what a model of text reads, and what one that translates writes
NUMBERS, CATEGORIES = "(numbers)", "(categories)"  # the inputs that join a table's columns
IDS, ITEM = "(ids)", "(item)"  # a recommender's: the user, the item and other categories
MOLECULE, PLACES = "(molecule)", "(places)"
NO_TARGET = -1
BETWEEN = "\x1f"  # stands between the tags, or the numbers, of one label

Kind = Literal[
    "image",  # (height, width, channels)
    "numbers",
    "categories",  # as text
    # Rows that pack documents. The last plane numbers each token's document, with 0 for padding.
    # (3, length): the tokens, and the one that follows each or else NO_TARGET. Where there are four
    # planes, the third has the bits of each target's weight, as a float32.
    "tokens",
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
    # As a custom processor gives them.
    "float32",
    "int32",
    "uint8",
]
PACKED_ROWS = ("tokens", "maskable", "sequences")
TOKEN_ROWS, TOKEN_LISTS = (*PACKED_ROWS, "sentence"), ("prompt", "passage")
_DTYPES = {"image": "uint8", "numbers": "float32", "places": "float32", "ids": "uint64"}
_DTYPES |= {"float32": "float32", "uint8": "uint8"}


class Framing(Record):
    """How a published model has its images brought to its square."""

    share: float = 1  # of the resized image's side that the square takes, from the middle
    keeps_aspect: bool = False  # then that is of the shorter side
    resample: int = 2  # Pillow's number of the filter


class Column(Record):
    """An input with one shape in every row."""

    kind: Kind
    shape: tuple[int, ...]
    names: tuple[str, ...] = ()  # of the columns, where it comes from those of a table
    tokenizer: str = ""  # its fingerprint
    vocabulary: int = 0  # its tokens, or the kinds of a molecule's bonds
    mask_token: int | None = None
    framing: Framing | None = None
    heals: bool = False  # whether a prompt's last space is left to the response's first token
    is_cut: bool = False  # whether a longer passage is cut short, as its published model does
    cuts_left: bool = False  # whether a text that is cut loses its start

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(source_of, self.names)))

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
        return size * {"image": 1, "uint8": 1, "ids": 8, "categories": 16, "name": 16}.get(
            self.kind, 4
        )

    def describe(self) -> str:
        if self.kind in TOKEN_ROWS:
            return f"{self.shape[-1]} tokens"
        if self.kind == "molecule":
            return f"a molecule of up to {self.shape[0]} atoms"
        return f"{'x'.join(map(str, self.shape)) or 1} {self.kind}"


class Schema(Record):
    inputs: dict[str, Column]
    label: str = ""  # the name of its column, in a table
    labels: tuple[str, ...] = ()  # or those of several, as the settings spell them
    user_features: tuple[str, ...] = ()  # a recommender's columns that describe the user
    item_features: tuple[str, ...] = ()
    optional: tuple[str, ...] = ()  # columns that a source may lack
    processor: str = ""  # a custom one, as `module:Class`
    processor_code: str = ""  # its fingerprint

    @property
    def is_packed(self) -> bool:
        return TEXT in self.inputs and self.inputs[TEXT].kind in PACKED_ROWS

    @property
    def is_plain(self) -> bool:
        """Whether all its inputs are numbers or categories."""
        return all(column.kind in ("numbers", "categories") for column in self.inputs.values())

    @property
    def row_bytes(self) -> int:
        return sum(column.row_bytes for column in self.inputs.values())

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


class ColumnSchema(Record):
    """How the cells of one column are read."""

    decimal: str = ""  # the mark, where the training data has shown one
    has_thousands: bool = False
    unit: str | None = ""  # a currency's sign or %. None takes any
    offset: float = 0  # taken from each number first, so that float32 keeps their differences
    truths: tuple[str, ...] = ()  # how false and true are spelled, where it holds nothing else
    digits: int = 0  # of codes with leading zeros, or 1 for other whole numbers
    is_complete: bool = False  # whether every sampled row had a value
    day_first: bool | None = None  # in dates such as 03/04/2026, where some have shown it


Span = tuple[float, float]


class TableSchema(Record):
    """How raw values are read. It is fitted on train, and applied to every file and format."""

    columns: dict[str, ColumnSchema] = {}
    missing: tuple[str, ...] | None = None  # None for the usual spellings
    is_typed: bool = False  # as in JSON and Parquet, where the text NA is no missing category
    pixels: dict[str, Span] = {}  # for black and white in deep images, of `int` and of `float`


class Scale(Record):
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


Loss = Literal["squared", "gamma", "poisson", "quantile"]
LOG_LOSSES = ("gamma", "poisson")  # under which a model gives the logarithm of the label


class Preprocessing(Record):
    """Travels with a model, so that inference takes the same raw data as training did."""

    row: Schema
    classes: tuple[str, ...]
    # These come from the train split alone.
    scales: dict[str, Scale] = {}  # of each `numbers` input
    quantiles: tuple[tuple[float, ...], ...] = ()  # of each of a table's numbers
    vocabularies: tuple[tuple[str, ...], ...] = ()  # of each of a table's categories
    category_counts: tuple[tuple[int, ...], ...] = ()  # of the rows that have each of those
    fitted: dict[str, JsonValue] = {}  # by a custom processor
    shares: dict[str, float] = {}  # of the rows that have each class or tag
    positive: str = ""  # of two classes, unless it is the last
    metric: str = ""  # that it is judged by, where a class is rare
    class_weights: dict[str, float] = {}
    threshold: float | None = None  # that the settings give
    target: Scale | None = None  # of labels that are numbers
    targets: tuple[str, ...] = ()  # their names, where there are several
    loss: Loss = "squared"
    levels: tuple[float, ...] = ()  # of the quantiles that it learns
    largest: float | tuple[float, ...] = 0  # of those labels
    liked_above: float = 0  # a recommender's label for an item that the user took to
    k: int = 10  # the length of the lists that it is measured on
    uses_features: bool = False  # of users and items, to rank
    new_items: int = 0  # that train lacks, and that are known by their features alone
    has_chats: bool = False
    has_answers: bool = False  # as chats have, and pairs of a prompt and a response
    heals_prompts: bool = False
    generation: dict[str, JsonValue] = {}  # a published model's generation config
    is_published: bool = False  # and predicts as it is
    id_counts: tuple[int, ...] = ()  # of each column of ids
    most_seen: int = 0  # items, of any one user
    most_held_out: int = 0  # and in validation and test
    lookups: str = ""  # the fingerprint of tables that are too large to stand here
    table: TableSchema | None = None

    def reads(self, prepared: "Preprocessing") -> bool:
        """Whether rows that were prepared so are as this model needs them."""
        ours, theirs = self.table or TableSchema(), prepared.table or TableSchema()

        def alike(name: str) -> bool:
            one, other = (table.columns.get(name, ColumnSchema()) for table in (ours, theirs))
            pairs = (one.truths, other.truths), (one.digits, other.digits)
            has_unit = None in (one.unit, other.unit) or one.unit == other.unit
            return (
                one.offset == other.offset and has_unit and all(a == b or not a for a, b in pairs)
            )

        names = (name for column in self.row.inputs.values() for name in column.names)
        is_spelled_alike = ours.is_typed == theirs.is_typed or CATEGORIES not in self.row.inputs
        return (
            (self.row, ours.missing, ours.pixels) == (prepared.row, theirs.missing, theirs.pixels)
            and is_spelled_alike
            and all(map(alike, names))
        )


def input_column(name: str) -> str:
    """The prefix keeps an input called `id` or `label` apart from the columns of those names."""
    return f"input.{name}"


def source_of(name: str) -> str:
    """The column that a part such as `joined (weekday)` comes from. Its own name has no space."""
    return name.partition(" (")[0]
