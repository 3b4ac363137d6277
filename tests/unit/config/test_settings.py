import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpuflow.config import hardware, run_form
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError
from tpuflow.preflight import checks

CLEAN = "name: cats\ndata:\n  source: photos\nmodel:\n  name: cnn\n"


def load(folder, text, *changes):
    (folder / "settings.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_settings(folder / "settings.yaml", changes)


def test_relative_paths_start_at_the_settings_file(tmp_path):
    settings = load(tmp_path, CLEAN, "predict.source=tfds:./prepared")
    assert settings.data.source == str(tmp_path / "photos")
    assert settings.storage == str(tmp_path / "tpuflow-storage")
    assert settings.predict.source == f"tfds:{tmp_path}/prepared"


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        f"---\n# cats\n\n{CLEAN}train:\n",
    ],
)
def test_a_file_as_editors_save_it_reads_like_a_clean_one(tmp_path, saved):
    assert load(tmp_path, saved) == load(tmp_path, CLEAN)


def test_numbers_as_people_write_them(tmp_path):
    train = load(tmp_path, CLEAN + "train: {learning_rate: 3e-4, steps: 1e5}").train
    assert (train.learning_rate, train.steps) == (0.0003, 100_000)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.stpes=5", "train.stpes: unknown setting. Did you mean 'steps'"),
        ("batch_size=8", "Did you mean 'train.batch_size'"),
        ("train.steps=0", "train.steps: should be greater than or equal to 1"),
        ("train.learning_rate=nan", "train.learning_rate"),
        ("train.steps", "is not KEY=VALUE"),
        ("accelerator=v5e-17", "v5e-16"),
        ("model.name=cnnn", "Did you mean 'cnn'"),
        ("task=clasify", "Did you mean 'classify'"),
        ("promote.metric=acuracy", "Did you mean 'accuracy'"),
        ("promote.threshold=95", "write 0.95"),
        ("accelerator=cpu-3", "train.batch_size: 128 does not divide .* Use 126 or 129"),
        ("train.mesh={data: 3, fsdp: 1}", "train.mesh"),
        ("kubeflow.tolerations=tpu", "such as kubeflow.tolerations.key"),
        ("kubeflow.tolerations={efect: x}", "Did you mean 'effect'"),
        ("kubeflow.host=https://x/#/runs", "kubeflow.host: should be an address"),
        ("kubeflow.host=me:secret@x", "^kubeflow.host: holds a password, which would be stored"),
        ("name=../up", "cannot name a folder"),
        ("storage=ftp://host/x", "storage: cannot use ftp://"),
        ("storage=gs://bucket/a[1]", "storage: Orbax cannot write"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        checks.check_settings(load(tmp_path, CLEAN, change), "train")


@pytest.mark.parametrize(
    "text",
    [CLEAN + "name: dogs\n", "name: " + "[" * 5000, "- a list"],
    ids=["repeated key", "deep", "list"],
)
def test_a_file_that_is_not_plain_settings_is_refused(tmp_path, text):
    with pytest.raises(InputError):
        load(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "chips", "devices", "hosts", "topology"),
    [
        ("v2-8", 4, 8, 1, "2x2"),
        ("v4-32", 16, 16, 4, "2x2x4"),
        ("v5litepod-8", 8, 8, 1, "2x4"),
        ("v5e-16", 16, 16, 4, "4x4"),
        ("v5p-128", 64, 64, 16, "4x4x4"),
        ("v6e-256", 256, 256, 64, "16x16"),
        ("tpu7x-8", 4, 8, 1, "2x2x1"),
        ("2xv5e-16", 32, 32, 8, "4x4"),
        ("h100-16", 16, 16, 2, ""),
        ("cpu-2x4", 8, 8, 2, ""),
    ],
)
def test_one_name_gives_the_slice(name, chips, devices, hosts, topology):
    found = hardware.accelerator(name)
    assert (found.chips, found.devices, found.hosts) == (chips, devices, hosts)
    assert found.topology == topology


def test_the_form_beats_the_file_and_overrides_beat_the_form():
    document = json.dumps({"name": "x", "train": {"steps": 1, "seed": 1, "batch_size": 1}})
    fields = {"steps": 20.0, "seed": 2}
    merged = run_form.merge(document, "train", fields, "train.seed=3 data.source=/my photos")
    assert (merged.train.batch_size, merged.train.steps, merged.train.seed) == (1, 20, 3)
    assert merged.data.source == "/my photos"


def test_a_fraction_of_a_step_is_refused_by_name():
    with pytest.raises(InputError, match=r"train\.steps"):
        run_form.merge("name: x", "train", {"steps": 2.5}, "")


@given(
    st.lists(st.sampled_from(["python", "3", "{", "%", "7B", "/kfp-workspace", "escaped:", "$"]))
)
def test_text_crosses_kfp_unchanged(pieces):
    shielded = run_form.shield("".join(pieces))
    assert not any(word in shielded for word in ("python3", "{{", "/kfp-workspace", "$$"))
    assert run_form.unshield(shielded) == "".join(pieces)


def test_values_that_look_like_syntax_stay_text():
    merged = run_form.merge("name: x", "train", {}, "predict.stop=';' 'data.source=[2024] a.csv',")
    assert (merged.predict.stop, merged.data.source) == ((";",), "[2024] a.csv")
