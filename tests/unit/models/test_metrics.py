import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, metrics

from tpuflow.core.schema import Column, Preprocessing, Schema
from tpuflow.models.tasks import calibrating
from tpuflow.models.tasks.base import Outputs
from tpuflow.models.tasks.classify import Classify
from tpuflow.models.tasks.curves import Ranked
from tpuflow.models.tasks.list_metrics import ListMetrics


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans(), st.integers(0, 3)), min_size=1))
def test_areas_with_ties_and_weights(rows):
    scores, truths, weights = np.array(rows, float).T
    found = Ranked(scores, truths).areas(weights)
    if len(set(truths[weights > 0])) < 2:
        assert found == {}
        return
    expected = {
        "roc_auc": metrics.roc_auc_score(truths, scores, sample_weight=weights),
        "pr_auc": metrics.average_precision_score(truths, scores, sample_weight=weights),
    }
    assert found == pytest.approx(expected)


def test_platts_fit_is_a_logistic_regression():
    random = np.random.default_rng(0)
    logits = random.normal(size=(50_000, 1)) * 3
    truths = random.logistic(size=logits.shape) < logits / 2 - 1
    fit = linear_model.LogisticRegression().fit(logits, truths[:, 0])
    found = calibrating.platt(logits, truths, np.ones(len(logits)))
    assert np.ravel(found) == pytest.approx([fit.coef_.item(), fit.intercept_.item()], abs=0.005)
    pairs, labels = np.hstack([0 * logits, logits]), random.logistic(size=50_000) < logits[:, 0] / 2
    scale, shift = calibrating.temperature(pairs, 1 * labels, np.ones(50_000), True)
    assert [scale, *shift] == pytest.approx([0.5, 0, 0], abs=0.02)


def test_each_users_list_is_judged_as_scikit_learn_does():
    random, k = np.random.default_rng(0), 5
    scores, likes = random.random((30, 20)), random.random((30, 20)) < 0.3
    likes[:, 0] = True
    users, items = (np.tile(it, 2) for it in np.nonzero(likes))  # each choice is made twice
    places = (-scores).argsort(1).argsort(1)
    observed = {"place": np.minimum(places[users, items], k), "choice": users >= 0}
    for name, ids in (("user", users), ("item", items)):
        observed |= {name: ids[:, None].astype(np.uint64).view(np.uint32), f"new {name}": ids < 9}
    weights = random.random(30)
    found = ListMetrics(observed, k)(weights[users], False).metrics
    new = likes & (np.arange(20) < 9)
    for among, truth, count in (("", likes, 30), ("_new_users", likes, 9), ("_new_items", new, 30)):
        truth, said, w = truth[:count], scores[:count], {"sample_weight": weights[:count]}
        recall = metrics.recall_score(truth, places[:count] < k, average="samples", **w)
        assert found[f"recall{among}"] == pytest.approx(recall)
        assert found[f"ndcg{among}"] == pytest.approx(metrics.ndcg_score(truth, said, k=k, **w))


def test_mixup_blends_losses_as_it_does_pixels():
    row = Schema(inputs={"x": Column(kind="image", shape=(2, 2, 1))})
    task, labels = Classify(Preprocessing(row=row, classes=("a", "b"))), np.arange(64) % 2
    pixels = np.broadcast_to(200 * labels[:, None, None, None], (64, 2, 2, 1)).astype(np.uint8)
    batch = {"input.x": pixels, "label": labels, "mask": np.ones(64, np.float32)}
    mixed = task.for_training(batch, jax.random.key(0), "mixup")
    of_b = np.array(mixed["input.x"][:, 0, 0, 0]) / 200
    losses, weights = task.losses(Outputs(np.log(np.tile([0.8, 0.2], (64, 1)))), mixed)
    expected = -(1 - of_b) * np.log(0.8) - of_b * np.log(0.2)
    np.testing.assert_allclose(losses["loss"], expected, rtol=1e-5)
    assert (abs(of_b - labels) > 0.1).any() and np.allclose(weights, 1)
