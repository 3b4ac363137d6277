"""Judges a recommender's lists: for each choice, and for each user."""

import numpy as np

from tpuflow.models.contracts import Arrays, Measures
from tpuflow.models.tasks.base import share


class ListMetrics:
    """A choice that is repeated counts once for its user, who weighs as their choices do."""

    def __init__(self, observed: Arrays, k: int) -> None:
        self._choices, self._hits = observed["choice"], observed["place"] < k
        users, items = (observed[name].view(np.uint64)[:, 0] for name in ("user", "item"))
        users, items = (np.unique(it, return_inverse=True)[1] for it in (users, items))
        _, first, self._pairs = np.unique(
            users << 32 | items, return_index=True, return_inverse=True
        )
        gains = np.append(1 / np.log2(2 + np.arange(k)), 0)
        self._users, self._gains = users[first], gains[observed["place"][first]]
        self._ideal, self._k = np.append(1, gains.cumsum()), k
        self._among = {"": np.ones(len(first), bool)}
        self._among |= {f"_new_{it}s": observed[f"new {it}"][first] for it in ("user", "item")}

    def __call__(self, weights: np.ndarray, draws: bool) -> Measures:
        weights = weights * self._choices
        rows, sums = (np.bincount(self._pairs, it) for it in (weights > 0, weights))
        metrics = {
            "hit_rate": share(weights @ self._hits, weights.sum()),
            "recall": 0.0,
            "ndcg": 0.0,
        }
        for among, chosen in self._among.items():
            if not (counted := chosen & (rows > 0)).any():
                continue
            terms = (
                None,
                sums[counted] / rows[counted],
                self._gains[counted] > 0,
                self._gains[counted],
            )
            counts, total, hits, gains = (np.bincount(self._users[counted], it) for it in terms)
            weight = total / (counts := np.maximum(counts, 1))
            metrics[f"recall{among}"] = share(weight @ (hits / counts), weight.sum())
            ideal = self._ideal[np.minimum(counts, self._k)]
            metrics[f"ndcg{among}"] = share(weight @ (gains / ideal), weight.sum())
        return Measures(metrics=metrics)
