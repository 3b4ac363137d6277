"""Compares an exported SavedModel with the batch pipeline's results."""

import base64
import json
import subprocess
import sys

import numpy as np

from support import tensorflow_only


def served(*requests):
    """Return the outputs for each folder and its inputs, from a process of TensorFlow's own."""
    given = json.dumps(
        [(str(folder), inputs) for folder, inputs in requests],
        default=lambda content: {"b64": base64.b64encode(content).decode()},
    )
    command = [sys.executable, "-P", tensorflow_only.__file__]
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_same(outputs, results, name=""):
    worst = 0
    assert len(outputs["error"]) == len(results)
    for place, right in enumerate(results.to_pylist()):
        row = {key: values[place] for key, values in outputs.items()}
        assert bool(row["error"]) == bool(right["error"]), (place, row["error"], right["error"])
        if right["error"]:
            assert all(it == "" or np.isnan(it) for it in np.ravel(row["prediction"])), place
            continue
        if "scores" in right:
            scores = dict(right["scores"])
            tags = [tag for tag in np.ravel(row["prediction"]) if tag]
            assert tags == np.ravel(right["prediction"]).tolist(), place
            assert len(row["classes"]) == len(scores)
            pairs = [(row["scores"], [scores[name] for name in row["classes"]])]
            # Where the model is sure, a misread input would change only the small scores.
            np.testing.assert_allclose(*pairs[0], 1e-3, 1e-30, err_msg=str(place))
        else:
            pairs = [(row["prediction"], _in_order(right["prediction"], row))]
        if right["score"] is not None:
            pairs.append((row["score"], right["score"]))
        if "quantiles" in right:
            each = [_in_order(right["quantiles"][f"{level:g}"], row) for level in row["levels"]]
            pairs.append((row["quantiles"], each))
        for ours, theirs in pairs:
            np.testing.assert_allclose(ours, theirs, 0, 1e-4, err_msg=str(place), strict=True)
            worst = max(worst, np.abs(np.subtract(ours, theirs)).max())
    spread = np.nanstd(outputs.get("scores", outputs["prediction"]), 0).max()
    assert spread > 1e-3, "the model gives all rows the same"
    print(f"{name}: within {worst:.1e}")


def _in_order(value, row):
    return [value[name] for name in row["targets"]] if isinstance(value, dict) else value
