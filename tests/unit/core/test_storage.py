import gzip
import io
import secrets
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
from fsspec import FSTimeoutError
from sklearn.metrics import accuracy_score

from support.command import ROOT, sets, tpuflow, write_config
from support.language import DECODER, all_pieces, sums, write_jsonl
from support.runs import ids_by_split, prepared_run, settings_for, whole_run
from tpuflow.checkpoints.hub_export import write_hub_model
from tpuflow.config.settings_file import load_settings
from tpuflow.core import storage
from tpuflow.core.outages import is_loss
from tpuflow.core.storage import bucket
from tpuflow.data import file_parts
from tpuflow.runs.registry import open_model

BUCKETS = [pytest.param(name, marks=pytest.mark.full) for name in ("s3", "gs")]
everywhere = pytest.mark.parametrize("root", ["tmp_path", *BUCKETS], indirect=True)
# The GCS emulator has neither preconditions nor uploads in chunks.
not_emulated = pytest.mark.parametrize("root", ["tmp_path", BUCKETS[0]], indirect=True)
in_buckets = pytest.mark.parametrize("root", BUCKETS, indirect=True)


@pytest.fixture
def root(request):
    return f"{request.getfixturevalue(request.param)}/{secrets.token_hex(4)}"


@everywhere
def test_files_and_folders_behave_the_same(root):
    for name in ("a/one", "a/b/two [1].txt", "a/b/two 1.txt", "ab", "a/empty"):
        storage.write(f"{root}/{name}", name.encode() * (name != "a/empty"))
    assert storage.children(f"{root}/a") == ["b", "empty", "one"]
    assert storage.children(f"{root}/none") == storage.children(f"{root}/ab") == []
    found = {file.path: file.size for file in storage.walk(f"{root}/a", skip=f"{root}/a/b")}
    assert found == {"one": 5, "empty": 0}
    assert storage.exists(f"{root}/a/b") and not storage.is_file(f"{root}/a/b")
    with storage.open_file(f"{root}/a/one") as file:
        file.seek(2)
        assert file.read() == b"one"
    storage.remove(f"{root}/a/b/two [1].txt")
    assert storage.children(f"{root}/a/b") == ["two 1.txt"]
    for file in list(storage.walk(f"{root}/a")):
        storage.remove(f"{root}/a/{file.path}")
    storage.tidy(f"{root}/a")
    assert storage.children(root) == ["ab"]
    storage.remove(f"{root}/none")
    assert [file.path for file in storage.walk(root)] == ["ab"]
    with pytest.raises(FileNotFoundError):
        storage.read(f"{root}/a/one")


@everywhere
def test_a_range_is_a_slice_of_the_file(root):
    storage.write(uri := f"{root}/file", content := bytes(range(200)))
    for start, stop in ((0, 1), (4, 90), (150, 999), (150, None), (-8, None), (-999, None)):
        assert storage.read_range(uri, start, stop) == content[start:stop]
    with pytest.raises(FileNotFoundError):
        storage.read_range(f"{root}/none", -8)


@everywhere
def test_line_endings_at_the_end_of_a_file_are_kept(root):
    for content in (b"a\r", b"a\n", b"a\r\n", b"\r\n\r"):
        storage.write(f"{root}/a", content)
        assert storage.read(f"{root}/a") == content


@not_emulated
def test_a_large_write_is_whole_or_absent(root, monkeypatch):
    monkeypatch.setattr(bucket, "CHUNK_BYTES", 5 * 2**20)
    content = secrets.token_bytes(11 * 2**20)

    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell() > 6 * 2**20:
                raise OSError(5, "the disk failed")
            return super().read(size)

    with pytest.raises(OSError, match="the disk failed"):
        storage.write(f"{root}/large", Failing(content))
    assert not storage.exists(f"{root}/large")
    storage.write(f"{root}/large", content)
    assert storage.read(f"{root}/large") == content


@not_emulated
def test_of_racing_creators_one_wins(root):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda n: storage.create(f"{root}/x", b"%d" % n), range(8)))
    assert won.count(True) == 1
    assert storage.read(f"{root}/x") == b"%d" % won.index(True)


@in_buckets
def test_a_read_that_times_out_is_no_damage_to_the_file(root):
    def time_out(*_):
        raise FSTimeoutError

    storage.write(f"{root}/a", b"rows")
    with storage.open_file(f"{root}/a") as file, pytest.raises(OSError) as raised:
        file.cache.fetcher = time_out
        file.readinto(bytearray(2))
    assert raised.value.errno and is_loss(raised.value)


@in_buckets
def test_a_source_in_a_bucket_reads_like_the_folder(root, photos, tmp_path):
    storage.copy_folder(str(photos), f"{root}/photos")
    run, dataset = prepared_run(f"{root}/photos", tmp_path)
    assert ids_by_split(run, dataset) == ids_by_split(*prepared_run(photos, tmp_path))
    storage.copy(str(photos / "blue/2.png"), f"{root}/photos/red/0.png")
    assert prepared_run(f"{root}/photos", tmp_path)[0].data_snapshot != run.data_snapshot


@in_buckets
@pytest.mark.long
def test_text_and_weights_go_in_and_out_of_a_bucket(root, tmp_path, monkeypatch):
    monkeypatch.setattr(file_parts, "PART_BYTES", 2048)
    source = write_jsonl(tmp_path / "text/a.jsonl", sums(200))
    (tmp_path / "text/b.jsonl.gz").write_bytes(gzip.compress(source.read_bytes(), 0))
    storage.copy_folder(str(source.parent), f"{root}/text")
    local = all_pieces(*prepared_run(source.parent, tmp_path / "local", *DECODER))
    assert all_pieces(*prepared_run(f"{root}/text", tmp_path / "far", *DECODER)) == local
    short = (source, f"{root}/storage", *DECODER, "train.steps=2", "data.validation_share=0")
    first = whole_run(settings_for(*short))
    write_hub_model(open_model(first.model), f"{first.model}/tokenizer", f"{root}/hf", "float32")
    still = ("model.name=", f"model.init_from={root}/hf", "train.learning_rate=1e-12")
    again = whole_run(settings_for(*short, *still), run_id="two")
    assert again.metrics["loss"] == pytest.approx(first.metrics["loss"], abs=1e-5)


@in_buckets
def test_the_quick_start_runs_and_resumes_in_a_bucket(root):
    def run(steps):
        changes = (
            f"storage={root}",
            f"train.steps={steps}",
            "accelerator=cpu-2",
            "promote.threshold=",
        )
        return whole_run(load_settings(ROOT / "examples/digits.yaml", changes))

    result = run(100)
    table = pq.read_table(io.BytesIO(storage.read(f"{result.predictions}/part-000000.parquet")))
    assert accuracy_score(table["label"], table["prediction"]) == result.metrics["accuracy"] > 0.9
    assert result.promoted and storage.exists(f"{root}/models/digits/champion.json")
    assert run(101).resumed_from_step == 100


@pytest.mark.full
def test_a_bucket_that_cannot_be_used_is_one_message(s3, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    done = tpuflow("run", write_config(tmp_path, photos, f"storage={s3}/x"))
    assert done.returncode == 2 and f"storage: cannot write to {s3}/x" in done.stderr


def test_several_hosts_on_s3_are_refused_early(photos, tmp_path):
    done = tpuflow(
        "run", write_config(tmp_path, photos), *sets("storage=s3://x", "accelerator=cpu-2x1")
    )
    assert done.returncode == 2 and "Use gs:// or a shared volume" in done.stderr
