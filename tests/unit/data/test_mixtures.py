"""Several sources in one run: a mixture, and held-out files from elsewhere."""

import collections
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.command import write_config
from support.data import write_csv, write_photos
from support.language import DECODER, all_pieces, pieces_of, write_jsonl
from support.runs import ids_by_split, prepared_run, rows_of, stop_at, train
from tpuflow.config.settings_file import load_settings
from tpuflow.core.errors import InputError
from tpuflow.data.batch_order import MixedOrder
from tpuflow.runs.metrics_log import read_validation


@given(
    st.lists(st.tuples(st.integers(1, 40), st.floats(0.1, 10)), min_size=1, max_size=4),
    st.sampled_from([1, 6, 64, 256]),
)
def test_sources_come_by_their_weights_and_each_goes_round_all_its_rows(sources, batch):
    counts, weights = zip(*sources, strict=True)
    order = MixedOrder([np.array([count]) for count in counts], weights, batch, 3)
    steps, slots = 2560 // batch // 4, np.arange(batch)
    blocks, rows = np.concatenate([order.locate(step, slots) for step in range(steps)], 1)
    shares = np.bincount(blocks, minlength=len(counts)) / len(blocks)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.02)
    for source, count in enumerate(counts):
        met = np.bincount(rows[blocks == source], minlength=count)
        assert np.ptp(met) <= 2 + 3 * min(batch, 64) / count
    some = slots[batch // 2 :]  # a host's
    np.testing.assert_equal(
        order.locate(steps - 1, some), (blocks[-len(some) :], rows[-len(some) :])
    )


def texts(word, count):
    return [{"text": f"{word} {n}"} for n in range(count)]


@pytest.mark.full
def test_a_mixture_resumes_exactly_and_has_a_validation_loss_for_each_source(tmp_path):
    write_jsonl(tmp_path / "few/train.jsonl", texts("aaaa", 40))
    write_jsonl(tmp_path / "few/test.jsonl", texts("AAAA", 3))
    write_jsonl(tmp_path / "many/train.jsonl", texts("zyxw", 400))

    def mixed(*weights):
        each = zip(("few", "many"), weights, strict=True)
        mixture = [{"source": str(tmp_path / name), "weight": weight} for name, weight in each]
        changes = "data.source=", f"data.mixture={json.dumps(mixture)}", "train.learning_rate=0.01"
        return "", tmp_path / "storage", *DECODER, *changes

    run, dataset = prepared_run(*mixed(30, 1))
    tested = pieces_of(run, dataset, "test")
    assert len(all_pieces(run, dataset)) == 443
    assert collections.Counter(name.partition(":")[0] for name in tested) == pytest.approx(
        {"few/test.jsonl": 3, "many/train.jsonl": 40}, rel=0.4
    )
    stop_at(5, *mixed(30, 1))
    with pytest.raises(InputError, match=r"data\.mixture"):
        train(*mixed(1, 30))
    runs = [
        train(*mixed(*it), run_id=name)
        for name, it in {"one": (30, 1), "whole": (30, 1), "other": (1, 30)}.items()
    ]
    assert runs[0][1].weights_sha256 == runs[1][1].weights_sha256
    resumed, _, other = (read_validation(run) for run, _ in runs)
    assert [line["step"] for line in resumed] == [4, 8, 12]
    assert resumed[-1]["loss/few"] < other[-1]["loss/few"]
    assert resumed[-1]["loss/many"] > other[-1]["loss/many"]


def table(first, stop):
    return [
        {"x": 7 ** (n / 31), "y": 5 ** (-n / 43), "kind": "ab"[n % 2], "label": "yn"[n % 2]}
        for n in range(first, stop)
    ]


@pytest.mark.parametrize("place", ["data/later", "apart"])
def test_held_out_files_are_their_split_wherever_they_lie_and_however_they_are_called(
    tmp_path, place
):
    for folder in ("data", place):
        (tmp_path / folder).mkdir()
    write_csv(tmp_path / "data/rows.csv", table(0, 100))
    write_csv(tmp_path / place / "train.csv", table(100, 110))
    write_jsonl(tmp_path / place / "test.jsonl", table(99, 100) + table(110, 115))
    run, dataset = prepared_run(
        tmp_path / "data", tmp_path / "s", f"data.splits.test={tmp_path / place}"
    )
    ids = ids_by_split(run, dataset)
    # The first of test.jsonl is a copy of a row that is trained on.
    assert ids["test"] == [f"test.jsonl:{n}" for n in range(2, 7)] + [
        f"train.csv:{n}" for n in range(1, 11)
    ]
    assert sorted(rows_of(run, dataset, "test")["label"].to_pylist()) == ["n"] * 7 + ["y"] * 8
    assert sorted(ids["train"] + ids["validation"]) == sorted(
        f"rows.csv:{n}" for n in range(1, 101)
    )


def test_held_out_photos_have_the_size_of_the_others(photos, tmp_path):
    write_photos(tmp_path / "more/test", 9, side=20, seed=1)  # whatever its folders are called
    changes = (f"data.splits.validation={tmp_path / 'more'}",)
    run, dataset = prepared_run(photos, tmp_path / "s", *changes)
    assert set(rows_of(run, dataset, "validation")["label"].to_pylist()) == {"red", "green", "blue"}
    assert dataset.preprocessing.row.inputs["image"].shape == (8, 8, 3)


@pytest.mark.parametrize(
    ("source", "named", "is_path"),
    [
        ("data/a.jsonl", "b.jsonl", True),
        ("data", "b.jsonl", True),
        ("data", "a.jsonl", False),
        ("data", "test", False),
        ("data", "held/*.jsonl", True),
        ("tfds:mnist", "test", False),
    ],
)
def test_a_bare_name_is_a_path_only_where_it_cannot_mean_a_part_of_the_source(
    tmp_path, source, named, is_path
):
    for file in ("data/a.jsonl", "a.jsonl", "b.jsonl", "test/c.py"):
        write_jsonl(tmp_path / file, [])
    settings = load_settings(write_config(tmp_path, source), [f"data.splits.test={named}"])
    assert settings.data.splits.test == (str(tmp_path / named) if is_path else named)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.mixture=[{source: /a}]", "in place of data.source"),
        ("data.splits.test=/nowhere/a.jsonl", "data.splits.test: /nowhere/a.jsonl does not exist"),
        ("train.epochs=2", "train.steps says how long"),
        ("train.decay_share=0.5", "is for train.schedule wsd"),
        ("train.optimizer_options.beta2=0.9", "adamw has no such option"),
        ("model.lora.dropout=0.1", "needs model.lora.rank"),
        ("evaluate.metrics=exactmatch", "exact_match"),
        ("promote.metric=exact_match", "plain text has no answers"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, change, message):
    source = write_jsonl(tmp_path / "a.jsonl", texts("a", 60))
    with pytest.raises(InputError, match=message):
        prepared_run(source, tmp_path / "s", *DECODER, change)
