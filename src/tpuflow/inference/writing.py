"""Stores one unit of predictions, so that readers see all of it or none."""

import base64
import json
import math
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO, cast

import pyarrow as pa
import pyarrow.parquet as pq

from tpuflow.core import storage
from tpuflow.runs.reuse import Stamp

GROUP_BYTES = 2**24


def store_unit(
    uri: str, results: Iterator[pa.Table], model: str, note: Callable[[Stamp], None]
) -> None:
    """`note` hears of the content first, so that no unit is ever there without its digest."""
    named = (table.replace_schema_metadata({"tpuflow.model": model}) for table in results)
    with tempfile.TemporaryFile() as file:
        WRITERS[uri.rpartition(".")[2]](file, named)
        note(Stamp.to_write(content := cast(BinaryIO, file)))
        storage.write(uri, content)


def _parquet(file: IO[bytes], results: Iterator[pa.Table]) -> None:
    held, size = [next(results)], 0
    with pq.ParquetWriter(file, held[0].schema, compression="zstd") as writer:
        for table in results:
            if (size := size + table.nbytes) > GROUP_BYTES:
                writer.write_table(pa.concat_tables(held))
                held, size = [], 0
            held.append(table)
        writer.write_table(pa.concat_tables(held))


def _json_lines(file: IO[bytes], results: Iterator[pa.Table]) -> None:
    for row in (row for table in results for row in json_rows(table)):
        file.write(json.dumps(row, ensure_ascii=False, default=str).encode() + b"\n")


def json_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    nested = [field.name for field in table.schema if isinstance(field.type, pa.JsonType)]
    for row in table.to_pylist(maps_as_pydicts="lossy"):
        yield _for_json(row | {name: json.loads(row[name] or "null") for name in nested})


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _for_json(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


WRITERS: dict[str, Callable[[IO[bytes], Iterator[pa.Table]], None]] = {
    "parquet": _parquet,
    "jsonl": _json_lines,
}
