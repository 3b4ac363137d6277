import os

import pytest

from tpuflow.config import run_form
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError
from tpuflow.core.user_code import CODE_PATH_VARIABLE

BASE = """
name: churn
data: {source: [a.csv, "days/{date}"], label: plan, ignore: [a, b]}
model: {name: "net:Net", options: {width: 8, depth: 2}}
train: {steps: 100, seed: 3}
"""


def write(folder, **files):
    for name, text in files.items():
        (path := folder / f"{name.replace('_', '/')}.yaml").parent.mkdir(exist_ok=True)
        path.write_text(text)
    return path


def test_a_file_changes_its_base_and_each_path_starts_at_its_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv(CODE_PATH_VARIABLE, "")
    changes = "storage: s\ndata: {ignore: [c]}\nmodel: {options: {width: 64}}\ntrain: {steps: null}"
    path = write(tmp_path, base=BASE, envs_prod=f"extends: ../base.yaml\n{changes}")
    settings = load_settings(path, ["train.seed=4"])
    assert settings.data.source == f'["{tmp_path}/a.csv", "{tmp_path}/days/{{date}}"]'
    assert (settings.storage, os.environ[CODE_PATH_VARIABLE]) == (
        f"{tmp_path}/envs/s",
        str(tmp_path),
    )
    assert (settings.data.label, settings.data.ignore) == ("plan", ("c",))
    assert settings.model.options == {"width": 64, "depth": 2}
    assert (settings.train.steps, settings.train.seed) == (None, 4)
    form = run_form.defaults(settings, "train")
    assert run_form.merge(run_form.as_document(settings), "train", form, "") == settings


@pytest.mark.parametrize(
    "named", ['data: {mixture: [{source: "rows:Rows"}]}', 'predict: {source: "rows:Rows"}']
)
def test_code_is_looked_for_beside_the_file_that_names_it(tmp_path, monkeypatch, named):
    monkeypatch.setenv(CODE_PATH_VARIABLE, "")
    load_settings(write(tmp_path, base=f"name: a\n{named}", envs_prod="extends: ../base.yaml"))
    assert os.environ[CODE_PATH_VARIABLE] == str(tmp_path)


def test_a_base_that_two_share_undoes_neither(tmp_path):
    files = {"base": BASE, "a": "extends: base.yaml\ntrain: {seed: 5}", "b": "extends: base.yaml"}
    assert load_settings(write(tmp_path, **files, c="extends: [a.yaml, b.yaml]")).train.seed == 5


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("extends: a.yaml", "leads back to"),
        ("extends: none.yaml", r"none\.yaml, which .*a\.yaml extends"),
        ("extends: {a: b}", "must name a local file"),
    ],
)
def test_a_bad_base_is_named(tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        load_settings(write(tmp_path, a=text))
