"""Each family's example against a simple baseline, on the same held-out rows.

    python examples/data/public.py && python benchmarks/families.py STORAGE [NAME ...]

Both sides are scored here, from the stored predictions and the source, and not by tpuflow.
"""

import collections
import json
import math
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import pyarrow as pa
from sklearn import feature_extraction, linear_model, naive_bayes, pipeline, preprocessing

import tpuflow
from tpuflow.core.columns import to_numpy
from tpuflow.core.schema import PLACES, TEXT
from tpuflow.data.blocks import Blocks
from tpuflow.preflight.orders import main_order
from tpuflow.runs.artifacts import Run
from tpuflow.runs.dataset import Dataset

EXAMPLES = Path(__file__).parents[1] / "examples"
DATA, STORAGE = EXAMPLES / "data/public", Path(sys.argv[1]).absolute()
Figures = dict[str, dict[str, float]]  # by measure: the model's, and each baseline's


class Example:
    def __init__(self, name: str, *changes: str, run_id: str = "") -> None:
        run_id = run_id or name
        command = [sys.executable, "-m", "tpuflow", "run", str(EXAMPLES / f"{name}.yaml"), "--json"]
        command += ["--run-id", run_id, *(f"--set={c}" for c in (f"storage={STORAGE}", *changes))]
        self.result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        print(self.result["reason"], file=sys.stderr)
        assert self.result["promoted"]
        self._run = Run.read(str(STORAGE / "runs" / run_id / "run.json"))
        self._dataset = Dataset.read(main_order(self._run).uri)
        self.predictions = pandas.read_parquet(self.result["predictions"]).set_index("id")

    def rows(self, split: str) -> pa.Table:
        blocks = Blocks(self._run.layout, self._dataset.splits[split])
        return next(blocks.batches(0, blocks.rows, blocks.rows))

    def array(self, split: str, name: str) -> np.ndarray:
        return to_numpy(self.rows(split), name, self._dataset.preprocessing.row.inputs[name])

    def splits_of(self, file: str) -> list[pandas.DataFrame]:
        """The source's own train and test rows, under their ids."""
        table = pandas.read_csv(DATA / file, keep_default_na=False)
        table.index = [f"{file}:{number + 1}" for number in range(len(table))]
        ids = [self.rows(split)["id"].to_pylist() for split in ("train", "test")]
        if self._dataset.counts:  # a packed row lists its documents
            ids = [[name for listed in each for name in json.loads(listed)] for each in ids]
        return [table.loc[each] for each in ids]


def fashion(model: str, *changes: str) -> Figures:
    changes += ("promote.threshold=",)  # which is for the example's own, longer run
    example = Example(
        "fashion_mnist", f"name={model}", f"model={{name: {model}}}", *changes, run_id=model
    )
    train, test = (example.array(s, "image").reshape(-1, 784) / 255 for s in ("train", "test"))
    taught, truth = (example.rows(s)["label"].to_numpy(False) for s in ("train", "test"))
    linear = linear_model.LogisticRegression(C=0.1, max_iter=200).fit(train, taught)
    found = example.predictions
    return {
        "accuracy": {
            model: (found.prediction == found.label).mean(),
            "logistic regression": linear.score(test, truth),
        }
    }


def packages() -> Figures:
    train, test = (example := Example("packages")).splits_of("packages.csv")
    bayes = pipeline.make_pipeline(
        feature_extraction.text.CountVectorizer(), naive_bayes.MultinomialNB(alpha=0.3)
    )
    baseline = bayes.fit(train.text, train.section).score(test.text, test.section)
    return {
        "accuracy": {
            "bert": (example.predictions.prediction[test.index] == test.section).mean(),
            "naive Bayes": baseline,
        }
    }


def pronounce() -> Figures:
    """The baseline says each letter as it most often is in words with a sound for each letter."""
    train, test = (example := Example("pronounce")).splits_of("words.csv")
    model = tpuflow.load_model(
        example.result["model"], {"predict.max_new_tokens": 16, "predict.batch_size": 256}
    )
    written = model.predict(list(test.word))["prediction"].to_pylist()
    heard = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for word, sounds in zip(train.word, train.sounds, strict=True):
        for letter, sound in zip(word, sounds, strict=True) if len(word) == len(sounds) else ():
            heard[letter][sound] += 1
    spelled = ["".join(heard[letter].most_common(1)[0][0] for letter in word) for word in test.word]
    return {
        "words right": {
            "t5": (test.sounds == written).mean(),
            "letter by letter": (test.sounds == spelled).mean(),
        }
    }


def movies() -> Figures:
    train, test = (example := Example("movies")).splits_of("ratings.csv")
    users = pandas.read_csv(DATA / "users.csv").userId
    lists = example.predictions.prediction[[f"users.csv:{n + 1}" for n in range(len(users))]]
    offered = dict(zip(users, ([int(item) for item in each] for each in lists), strict=True))
    rated_by = pandas.read_csv(DATA / "ratings.csv").groupby("userId").movieId.agg(set)
    assert not any(set(offered[user]) & items for user, items in rated_by.items())
    # The lists leave out the test rows too, so the metric's own are ranked here.
    model = tpuflow.load_model(example.result["model"], {"predict.output": "score"})
    items = train.drop_duplicates("movieId")[["movieId", "year"]]
    pairs = users.to_frame().merge(items, how="cross")
    appeal = model.predict(pairs)["score"].to_numpy().reshape(len(users), -1)
    seen, liked = train.groupby("userId").movieId.agg(set), test[test.rating > 3]
    popular = train[train.rating > 3].movieId.value_counts().index

    def unseen(user: int, ranked: Any) -> list[int]:
        return [item for item in ranked[:3000] if item not in seen[user]][:10]

    ranked = items.movieId.to_numpy()[np.argsort(-appeal)]
    offered = {user: unseen(user, own) for user, own in zip(users, ranked, strict=True)}
    usual = {user: unseen(user, popular) for user in users}

    def hit_rate(top: dict[Any, list[int]]) -> float:
        return np.mean(
            [item in top[user] for user, item in zip(liked.userId, liked.movieId, strict=True)]
        )

    mean, by_user = train.rating.mean(), pandas.Series(0.0, seen.index)
    for _ in range(10):  # each mean is drawn towards the overall one, as is usual
        rest = (train.rating - mean - train.userId.map(by_user)).groupby(train.movieId)
        by_item = rest.sum() / (rest.count() + 5)
        rest = (train.rating - mean - train.movieId.map(by_item)).groupby(train.userId)
        by_user = rest.sum() / (rest.count() + 10)
    means = mean + test.userId.map(by_user).fillna(0) + test.movieId.map(by_item).fillna(0)
    rated = model.predict(test.reset_index(drop=True))["prediction"].to_numpy()
    assert math.isclose(hit_rate(offered), example.result["metrics"]["hit_rate"], abs_tol=1e-3)
    return {
        "hit rate at 10": {"dlrm": hit_rate(offered), "popularity": hit_rate(usual)},
        "rmse": {
            "dlrm": _rmse(rated, test.rating),
            "user and item means": _rmse(means, test.rating),
        },
    }


def solubility() -> Figures:
    from rdkit import Chem
    from rdkit.Chem import Descriptors
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    train, test = (example := Example("solubility")).splits_of("solubility.csv")
    assert set(map(MurckoScaffoldSmiles, train.smiles)) & set(
        map(MurckoScaffoldSmiles, test.smiles)
    ) <= {""}
    names = "MolLogP MolWt TPSA NumRotatableBonds NumAromaticRings NumHDonors NumHAcceptors".split()  # noqa: SIM905

    def described(rows: pandas.DataFrame) -> list[list[float]]:
        return [
            [getattr(Descriptors, n)(m) for n in names]
            for m in map(Chem.MolFromSmiles, rows.smiles)
        ]

    ridge = pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.RidgeCV())
    baseline = ridge.fit(described(train), train.solubility).predict(described(test))
    found = example.predictions.prediction[test.index]
    return {
        "rmse": {
            "gnn": _rmse(found, test.solubility),
            "ridge regression": _rmse(baseline, test.solubility),
        }
    }


def proteins() -> Figures:
    example = Example("proteins")
    train, test = (example.array(split, TEXT)[:, 1].ravel() for split in ("train", "test"))
    counts = 1 + np.bincount(train[train >= 0], minlength=test.max() + 1)
    found = example.predictions.dropna(subset="prediction")
    baseline = -np.log(counts / counts.sum())[test[test >= 0]].mean()
    return {
        "loss": {
            "bert": np.average(found.prediction, weights=found.tokens),
            "residue frequencies": baseline,
        }
    }


def contacts() -> Figures:
    """The share of contacts among the L likeliest pairs, at least six residues apart."""
    pretrained = f"model.init_from={Example('proteins').result['model']}"
    example = Example("contacts", pretrained)

    def pairs(places: np.ndarray) -> tuple[np.ndarray, ...]:
        known = np.flatnonzero(np.isfinite(places[1:, 0]))
        first, second = (known[side] for side in np.nonzero(known - known[:, None] >= 6))
        return (
            first,
            second,
            np.linalg.norm(places[1 + first] - places[1 + second], axis=1) < 8,
            len(known),
        )

    taught = list(map(pairs, example.array("train", PLACES)))
    apart, touch = (
        np.concatenate(each) for each in zip(*((j - i, t) for i, j, t, _ in taught), strict=True)
    )
    usual = np.bincount(apart, touch, 1000) / np.maximum(1, np.bincount(apart, minlength=1000))
    scores, draw = collections.defaultdict[str, list[float]](list), np.random.default_rng(0)
    for name, places in zip(
        example.rows("test")["id"].to_pylist(), example.array("test", PLACES), strict=True
    ):
        first, second, touches, count = pairs(places)
        found = np.stack(example.predictions.prediction[name])[first, second]
        by_distance = usual[second - first] + 1e-9 * draw.random(len(first))
        for rival, probabilities in {"bert": found, "sequence distance": by_distance}.items():
            scores[rival] += (
                [touches[np.argsort(-probabilities)[:count]].mean()] if len(first) else []
            )
    return {"precision at L": {rival: np.mean(each) for rival, each in scores.items()}}


def _rmse(values: Any, truth: Any) -> float:
    return math.sqrt(np.mean((np.asarray(values) - np.asarray(truth)) ** 2))


CASES = {
    "resnet": lambda: fashion("resnet", "train.steps=600", "train.batch_size=64"),
    "vit": lambda: fashion("vit", "train.steps=3000", "model.options.patch=7"),
    **{f.__name__: f for f in (packages, pronounce, movies, solubility, proteins, contacts)},
}

if __name__ == "__main__":
    for name in sys.argv[2:] or CASES:
        began = time.monotonic()
        figures = {
            m: {k: round(float(v), 4) for k, v in f.items()} for m, f in CASES[name]().items()
        }
        print(json.dumps({name: figures, "seconds": round(time.monotonic() - began)}), flush=True)
