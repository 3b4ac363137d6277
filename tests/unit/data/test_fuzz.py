"""Whatever a parser is given, it gives a result or an InputError."""

import contextlib
import datetime
import io
import json
from zoneinfo import ZoneInfo

from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.samples import SAMPLES, manifest_kinds, stored_manifests
from tpuflow.backends import cron
from tpuflow.checkpoints import safetensors
from tpuflow.config import hardware, reference, run_form
from tpuflow.config.chips import CHIPS
from tpuflow.config.settings import Settings
from tpuflow.core.errors import InputError
from tpuflow.data.formats import fasta
from tpuflow.data.formats.contract import BadFile, Opened
from tpuflow.data.formats.unpacking import DAMAGE
from tpuflow.preflight import checks

often = settings(max_examples=5 * settings.default.max_examples)
NOW = datetime.datetime(2027, 1, 15, tzinfo=datetime.UTC)
KEYS = [key for key, _, _ in reference.described(Settings)]
ODD = st.sampled_from([None, True, -1, 0, 1.5, 1e999, 10**30, "", "x", [], [[]], {}, {"a": 1}])


def pieces(*words, most=6):
    return st.lists(st.sampled_from(words) | st.text(max_size=2), max_size=most).map("".join)


NUMBER = st.sampled_from(["0", "1", "3", "8", "16", "256", "999999", "9" * 30, "٣", "auto"])


@often
@given(
    st.tuples(
        pieces("2x", "0x", most=1),
        st.sampled_from(list(CHIPS)),
        st.just("-"),
        NUMBER,
        pieces("x4", "x0", " ", most=1),
    ).map("".join)
    | pieces("v5e", "cpu", "-", "x", "auto", "8")
)
def test_accelerator_names(name):
    with contextlib.suppress(InputError):
        found = hardware.accelerator(name)
        assert found.devices == found.hosts * found.devices_per_host > 0
        assert hardware.accelerator(found.name) == found


FIELD = st.sampled_from(["*", "1", "2", "30", "1,*", "*/7", "2-5"]) | pieces(
    *"*/-,?0137", "mon", "feb", most=4
)


@often
@given(
    st.lists(FIELD, min_size=5, max_size=5).map(" ".join),
    st.sampled_from(["UTC", "Asia/Kathmandu", ".."]),
)
@example("0 0 30 2 1,*", "UTC")
def test_cron(text, zone):
    with contextlib.suppress(InputError):
        found = cron.parse(text, zone)
        assert next(found.firings(NOW)) > NOW and cron.parse(str(found), zone) == found
        cron.convert(found, ZoneInfo("UTC"), NOW)


VALUE = NUMBER | pieces(
    *"[]{}:, '\"\\&*!-.", "1e999", "nan", "null", "a", "1", "gs://", "hf:", "tfds:", "\0"
)


@settings(often, max_examples=3 * often.max_examples)
@given(st.lists(st.tuples(st.sampled_from(KEYS) | pieces("train", ".", "mesh"), VALUE), max_size=2))
@example([("predict.stop", """'["\\UFFFFFFFF"]'""")])
def test_overrides(changes):
    document = "{name: x, data: {source: synthetic}, model: {name: mlp}}"
    with contextlib.suppress(InputError):
        merged = run_form.merge(document, "train", {}, " ".join(map("=".join, changes)))
        assert Settings.model_validate_json(merged.model_dump_json()) == merged
        checks.check_settings(merged, "train")


@often
@given(
    pieces(">", ">a b", "\n", "\r", "MKV", "*", ";", " 1", "\ufeff", most=12).map(str.encode)
    | st.binary(max_size=30)
)
def test_fasta(content):
    with contextlib.suppress(BadFile, *DAMAGE):  # which the caller lists as a file that is bad
        for batch in fasta.batches(Opened(io.BytesIO(content))):
            good = [row for at, row in enumerate(batch.content) if at not in batch.errors]
            assert all(row["sequence"].isalpha() and row["sequence"].isupper() for row in good)


@st.composite
def spoilt(draw, document):
    if not (isinstance(document, dict | list) and document and draw(st.integers(0, 5))):
        return draw(ODD)
    key = draw(
        st.sampled_from(list(document) if isinstance(document, dict) else range(len(document)))
    )
    changed = document.copy()
    changed[key] = draw(spoilt(document[key]))
    return changed


MANIFESTS = list(
    {fields["format"]: fields for _, fields in stored_manifests(SAMPLES / "1")}.values()
)


@often
@given(st.sampled_from(MANIFESTS), st.data())
def test_manifests(tmp_path_factory, fields, data):
    file, kind = tmp_path_factory.getbasetemp() / "manifest", manifest_kinds()[fields["format"]]
    text = json.dumps(data.draw(spoilt({k: v for k, v in fields.items() if k != "seal"})))
    file.write_text(text[: data.draw(st.sampled_from([None, None, None, -1, 9, 0]))])
    with contextlib.suppress(InputError):
        assert isinstance(kind.read(str(file)), kind)


@often
@given(spoilt({"a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}}))
@example({"a": {"dtype": "F32", "shape": [2, 2], "data_offsets": [-16, 0]}})
def test_safetensors_headers(tmp_path_factory, header):
    folder, text = tmp_path_factory.getbasetemp(), json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    with contextlib.suppress(InputError):
        for tensor in safetensors.list_tensors(str(folder)).values():
            assert tensor.dtype != "F32" or not tensor.read(0, tensor.shape[0]).any()
