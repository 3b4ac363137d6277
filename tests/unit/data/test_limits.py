"""Small files that would grow without end are read within bounds, or refused."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from support.data import csv_text, customers
from support.runs import prepared_run
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError
from tpuflow.data.formats import delimited, json_rows, parquet, plain
from tpuflow.data.formats.contract import Opened


def repeating(path, rows, size):
    text = pa.DictionaryArray.from_arrays(pa.array([0] * rows), pa.array(["x" * size]))
    table = pa.table({"text": text, "label": [n % 2 for n in range(rows)]})
    pq.write_table(table, path, store_schema=False)
    return path


def test_a_long_value_that_parquet_stores_once(tmp_path):
    with pytest.raises(InputError, match="a row group grows to 3,8"):
        prepared_run(repeating(tmp_path / "a.parquet", 8000, 500_000), tmp_path / "s")
    with repeating(tmp_path / "b.parquet", 400, 500_000).open("rb") as file:
        sizes = [(len(b), b.content["text"].nbytes) for b in parquet.batches(Opened(file))]
    assert sum(rows for rows, _ in sizes) == 400 and max(size for _, size in sizes) < 2**26 + 2**20


@pytest.mark.full
def test_a_huge_transparent_image_takes_little_more_than_its_pixels(tmp_path):
    Image.new("RGBA", (15_800, 15_800), (0, 0, 255, 51)).save(tmp_path / "a.png", compress_level=1)
    code = """if True:
        import resource, sys
        from tpuflow.data import images
        from tpuflow.core.schema import Column
        column, depth = Column(kind="image", shape=(8, 8, 3)), images.Depth({}, "")
        pixels, _ = images.decode(open(sys.argv[1], "rb").read(), column, depth, {})
        print(*pixels[4, 4], [s.split()[1] for s in open("/proc/self/status") if "VmHWM" in s][0])
    """
    said = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.png"])
    *colour, kilobytes = map(int, said.split())
    assert colour == [204, 204, 255] and kilobytes < 1.5 * 2**20


def test_another_field_in_each_row(tmp_path):
    rows = ({"x": n, "label": n % 2, f"key{n}": 1} for n in range(40_000))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="fields are each in very few rows"):
        prepared_run(tmp_path / "a.jsonl", tmp_path / "s")


def test_a_long_text_that_settings_alias(tmp_path):
    text = f"name: &a {'x' * 400_000}\ncommand: [{', '.join(['*a'] * 15_000)}]"
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match="MiB of text"):
        load_settings(tmp_path / "a.yaml")


@pytest.mark.parametrize("reader", [delimited, json_rows, plain])
def test_millions_of_empty_lines_take_no_python_each(tmp_path, reader):
    text = csv_text(customers(1)) if reader is delimited else '{"a": 1}\n'
    empty, calls = b"\n" * 2**23, []
    (tmp_path / "a.gz").write_bytes(gzip.compress(empty + text.encode() + empty, 1))
    with (tmp_path / "a.gz").open("rb") as file:
        sys.setprofile(lambda *_: calls.append(1))
        try:
            batches = list(reader.batches(Opened(file)))
        finally:
            sys.setprofile(None)
    assert sum(map(len, batches)) == 1 and len(calls) < 2**19
