"""Tables that are split by row, and the task `recommend`."""

import collections
import math
import re

import jax
import numpy as np
import optax
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tpuflow
from support.data import write_csv
from support.families import ratings
from support.runs import mesh_of, prepared_run, rows_of, settings_for, whole_run
from tpuflow.checkpoints.loading import open_lookups
from tpuflow.checkpoints.pretrained.staging import spec_of
from tpuflow.core.errors import InputError
from tpuflow.data import id_lookups
from tpuflow.engine.network import Network
from tpuflow.parallel import embedding_tables, sharding
from tpuflow.planner.planner import make_plan
from tpuflow.training import train_step

DLRM = ("model.name=dlrm", "model.options={width: 8, hidden: 16}")
HUGE = "model.options={width: 128, rows: {userid: 130000000, movieid: 70000000}}"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("ratings") / "a.csv", ratings())


@pytest.mark.parametrize(
    ("sizes", "length"), [((2, 2, 2), 192), ((1, 1, 1), 192), ((3, 2, 1), 130)]
)
def test_lookups_updates_and_rankings_equal_those_of_a_whole_table(monkeypatch, sizes, length):
    shape = dict(zip(("data", "fsdp", "tensor"), sizes, strict=True))
    mesh, draw = (
        sharding.make_mesh(shape, jax.devices()[: math.prod(sizes)]),
        np.random.default_rng(0),
    )
    table, gradients, queries = (
        draw.normal(size=s).astype("f4") for s in ((length, 8), (24, 2, 8), (24, 8))
    )
    rows = draw.choice([0, 1, 23, 24, 64, 65, length - 1], (24, 2)).astype("i4")
    monkeypatch.setattr(embedding_tables, "SCORES_AT_ONCE", 24 * 7)

    @jax.jit
    def ours(table):
        return (
            embedding_tables.look_up(mesh, table, rows),
            embedding_tables.adagrad(mesh, table, 0.1 + 0 * table, rows, gradients, 0.3)[0],
            embedding_tables.best_rows(mesh, table, queries, 5, range(1, length - 3), rows),
        )

    found, updated, best = ours(table)
    np.testing.assert_array_equal(found, table[rows])
    np.add.at(whole := np.zeros_like(table), rows, gradients)
    adagrad = optax.adagrad(0.3, 0.1, eps=0)
    np.testing.assert_allclose(
        updated, table + adagrad.update(whole, adagrad.init(table))[0], atol=1e-6
    )
    scores = queries @ table.T
    scores[:, [0, -1, -2, -3]] = scores[np.arange(24)[:, None], rows] = -np.inf
    np.testing.assert_array_equal(best.rows, np.argsort(-scores)[:, :5])
    np.testing.assert_allclose(best.log_total, np.log(np.exp(scores).sum(1)), rtol=1e-5)


@pytest.mark.full
def test_it_offers_each_user_unseen_items_of_their_kind(source, tmp_path):
    users = write_csv(tmp_path / "users.csv", [{"UserID": f"{n}.0"} for n in (*range(60), 999)])
    changes = (
        "train.steps=150",
        "train.batch_size=64",
        "train.learning_rate=0.01",
        "predict.top_k=2",
    )
    changes += (
        "task_options.liked_above=0",
        "checkpoint.every_steps=150",
        f"predict.source={users}",
        "predict.columns=UserID",
    )
    settings = settings_for(source, tmp_path, *DLRM, *changes, "accelerator=cpu-2")
    result = whole_run(settings)
    assert result.metrics["hit_rate"] > 0.9 and result.metrics["rmse"] < 0.6
    seen = {(row["userId"], row["movieId"]) for row in ratings()}
    *known, stranger = pq.read_table(result.predictions).to_pylist()
    assert all(row["known_user"] for row in known) and stranger["known_user"] is False
    assert len(stranger["prediction"]) == 2 and stranger["UserID"] == "999.0"
    assert not any(
        (user, item) in seen for user, row in enumerate(known) for item in row["prediction"]
    )
    left = {u for u in range(60) if any((u, f"Film-{n}") not in seen for n in range(u % 4, 40, 4))}
    assert np.mean([int(known[user]["prediction"][0][5:]) % 4 == user % 4 for user in left]) > 0.9
    [every] = (
        tpuflow.load_model(result.model, {"predict.top_k": 100})
        .predict([{"userId": 1}])
        .to_pylist()
    )
    assert {(1, item) for item in every["prediction"]} == {
        (1, f"Film-{n}") for n in range(40)
    } - seen
    assert sum(every["scores"]) == pytest.approx(1, 1e-4) and every["score"] == max(every["scores"])


@pytest.mark.full
def test_a_step_changes_only_the_rows_it_uses_and_in_parts_gives_each_its_gradient(
    source, tmp_path
):
    changes = ("accelerator=cpu-4", "model.options.dropout=0", "train.batch_size=1024")
    run, dataset = prepared_run(source, tmp_path, *DLRM, *changes)
    network = Network(spec_of(run, dataset.preprocessing), mesh_of(run.settings), "float32")
    open_lookups(network, run.layout.lookups(dataset.preprocessing.lookups))
    # Few distinct rows, so that which others share a row's group matters little.
    rows = rows_of(run, dataset, "train").take(np.arange(1024) // 2 % 16)
    batch = network.task.encode(rows) | {"mask": np.ones(1024, "f4")}
    before, changes = (
        jax.device_get(train_step.initial_state(network, 0)["weights"]["tables.0"]),
        [],
    )
    for parts in (1, 2):
        step = train_step.compile_step(
            network, run.settings.train.model_copy(update={"accumulation": parts})
        )
        state, _ = step(train_step.initial_state(network, 0), batch, np.int32(0))
        changes.append(np.asarray(state["weights"]["tables.0"]) - before)
        assert set(np.flatnonzero(changes[-1].any(1))) == {0, *batch["(ids)"][:, 0]}
    assert np.corrcoef(*(change.ravel() for change in changes))[0, 1] > 0.95


def test_ids_are_counted_in_pieces_as_at_once(monkeypatch):
    monkeypatch.setattr(id_lookups, "MERGED_AT_LEAST", 10)
    values, tally = (
        np.random.default_rng(0).integers(0, 300, (40, 25)).astype("u8"),
        id_lookups._Tally(),
    )
    for piece in values:
        tally.add(piece)
    np.testing.assert_equal(tally.result(), np.unique(values, return_counts=True))


def clicks(users=60, items=40, each=12):
    """Each user clicks on different items, mostly the first, and all go on for as long."""
    random, odds = np.random.default_rng(0), 1 / np.arange(1, items + 1)
    return [
        {"user": f"u{user}", "item": f"i{item}", "timestamp": 1_700_000_000 + 1000 * turn + user}
        for user in range(users)
        for turn, item in enumerate(random.choice(items, each, False, odds / odds.sum()))
    ]


def test_a_log_is_split_by_time_and_nobody_is_offered_what_they_have_had(tmp_path):
    rows = [*clicks(), {"user": "late", "item": "i0", "timestamp": 1_800_000_000}]
    source = write_csv(tmp_path / "a.csv", rows)
    result = whole_run(settings_for(source, tmp_path / "s", *DLRM, "checkpoint.every_steps=12"))
    rows.sort(key=lambda row: row["timestamp"])
    train, test = rows[: result.rows["train"]], rows[-result.rows["test"] :]
    users = sorted({row["user"] for row in rows})
    model = tpuflow.load_model(result.model, {"predict.top_k": 40})
    lists = dict(zip(users, model.predict(users)["prediction"].to_pylist(), strict=True))
    assert not any(row["item"] in lists[row["user"]] for row in rows)

    pairs = [{"user": user, "item": f"i{item}"} for user in users for item in range(40)]
    scores = tpuflow.load_model(result.model, {"predict.output": "score"}).predict(pairs)["score"]
    appeal = {
        tuple(pair.values()): own for pair, own in zip(pairs, scores.to_pylist(), strict=True)
    }
    counts, had = (
        collections.Counter(r["item"] for r in train),
        {tuple(r.values())[:2] for r in train},
    )

    def hit_rate(merit):
        def place(user, item):
            others = (other for other in counts if (user, other) not in had)
            return sum(merit(user, other) > merit(user, item) for other in others)

        return np.mean(
            [row["item"] in counts and place(*list(row.values())[:2]) < 10 for row in test]
        )

    assert result.metrics["hit_rate"] == pytest.approx(hit_rate(lambda *pair: appeal[pair]))
    # Items that are equally popular may come in any order.
    assert result.baseline["hit_rate"] == pytest.approx(hit_rate(lambda _, i: counts[i]), abs=0.06)


@pytest.mark.full
def test_lists_follow_what_users_like(tmp_path):
    """Each user rates the items of two kinds out of five, and hates one of them."""
    random, rows = np.random.default_rng(0), []
    for user in range(200):
        for kind, stars in ((user % 5, (4, 5)), ((user + 1) % 5, (1, 2))):
            items = random.choice(np.arange(kind, 100, 5), 15, False).tolist()
            rows += [{"user": user, "item": n, "rating": int(random.choice(stars))} for n in items]
    changes = (
        "model.name=dlrm",
        "train.steps=400",
        "train.batch_size=128",
        "checkpoint.every_steps=",
    )
    result = whole_run(settings_for(write_csv(tmp_path / "a.csv", rows), tmp_path / "s", *changes))
    lists = tpuflow.load_model(result.model).predict(list(map(str, range(200))))["prediction"]
    kinds = (np.array(lists.to_pylist(), int) - np.arange(200)[:, None]) % 5
    print((kinds == 1).mean(), (kinds[:, :5] == 0).mean(), result.reason)
    assert (kinds == 1).mean() < 0.02 and (kinds[:, :5] == 0).mean() > 0.9
    assert result.defaults["task_options.liked_above"] == "3" and result.promoted
    assert result.metrics["hit_rate"] > 0.9


def test_long_ids_as_floats_and_labels_as_truths_are_what_they_mean(tmp_path):
    rows = [{"user": n % 7, "item": 9780000000001 + n, "clicked": n % 3 > 0} for n in range(99)]
    prepared = []
    for kind, own in {
        "plain": [r | {"clicked": int(r["clicked"])} for r in rows],
        "pandas": [r | {"item": 1.0 * r["item"]} for r in rows],
    }.items():
        (tmp_path / kind).mkdir()
        pq.write_table(pa.Table.from_pylist(own), tmp_path / kind / "a.parquet")
        run, dataset = prepared_run(tmp_path / kind, tmp_path, *DLRM, "data.id=item", run_id=kind)
        prepared.append(rows_of(run, dataset, "train"))
    assert prepared[0] == prepared[1] and set(prepared[1]["label"].to_pylist()) == {"0", "1"}


def test_choices_with_no_label_train_the_ranking_alone(source, tmp_path):
    result = whole_run(
        settings_for(source, tmp_path, *DLRM, "data.ignore=rating", "checkpoint.every_steps=12")
    )
    assert result.metrics.keys() == {"hit_rate", "recall", "ndcg"}
    assert pq.read_table(result.predictions)["label"].null_count == result.rows["test"]
    with pytest.raises(InputError, match="no rmse with these labels"):
        prepared_run(
            source, tmp_path, *DLRM, "data.ignore=rating", "promote.metric=rmse", run_id="b"
        )
    with pytest.raises(InputError, match=r"champion .* has no rmse"):
        prepared_run(source, tmp_path, *DLRM, "promote.metric=rmse", run_id="c")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.user=usr", "Did you mean 'userid'"),
        ("data.item=userId", "three columns"),
        ("model.options.rows.film=9", "no column of ids 'film'"),
    ],
)
def test_a_wrong_column_is_named(source, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        prepared_run(source, tmp_path, *DLRM, change)


def huge(source, storage, accelerator):
    changes = ("model.name=dlrm", HUGE, f"accelerator={accelerator}", "train.batch_size=16384")
    run, dataset = prepared_run(source, storage, *changes)
    return run.settings, spec_of(run, dataset.preprocessing)


def test_a_step_on_100_gb_of_tables_moves_and_copies_none_of_them(source, tmp_path):
    settings, spec = huge(source, tmp_path, "cpu-8")
    network = Network(spec, mesh_of(settings), "float32")
    assert sum(4 * network.shapes[name].size for name in network.tables) > 100e9
    step = train_step.compile_step(network, settings.train)
    moved = re.findall(
        r"= (.*?) (?:all-|reduce-scatter|collective-permute)[\w-]*\(", step.as_text()
    )
    sizes = [
        math.prod(map(int, shape.split(",")))
        for line in moved
        for shape in re.findall(r"\[([\d,]+)\]", line)
    ]
    assert sizes and max(sizes) <= 16384 * 2 * 128
    assert step.memory_analysis().temp_size_in_bytes < 1e9


def test_they_are_planned_to_fit_a_v5p_32_and_not_a_v5e_8(source, tmp_path, monkeypatch):
    monkeypatch.setattr("tpuflow.planner.compiler.Compiler.ask", lambda *_: None)
    settings, spec = huge(source, tmp_path, "v5p-32")
    plan = make_plan(settings, spec)
    assert plan.fits and 2 * 102.4e9 / 16 < plan.bytes_per_chip < 14e9
    assert not make_plan(settings.model_copy(update={"accelerator": "v5e-8"}), spec).fits


@pytest.mark.compiler
def test_the_tpu_compiler_agrees_and_so_holds_no_whole_table(source, tmp_path):
    plan = make_plan(*huge(source, tmp_path, "v5p-32"))
    assert plan.confirmed and plan.fits and plan.bytes_per_chip < 20e9
