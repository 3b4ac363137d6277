"""A script that runs SavedModels as TF Serving does, in a session, without tpuflow or JAX.

It reads a JSON list of `[folder, inputs]`, and prints a list of outputs.
"""

import base64
import json
import sys


def outputs_of(folder, inputs):
    import numpy as np
    import tensorflow.compat.v1 as tf

    with tf.Session(graph=tf.Graph()) as session:
        signature = tf.saved_model.load(session, ["serve"], folder).signature_def["serving_default"]
        assert set(signature.inputs) == set(inputs), list(signature.inputs)
        feeds = {
            signature.inputs[name].name: np.array(values, object) for name, values in inputs.items()
        }
        fetches = {name: it.name for name, it in signature.outputs.items()}
        whole = session.run(fetches, feeds)
        for rows in (0, 1):
            part = session.run(fetches, {name: it[:rows] for name, it in feeds.items()})
            assert {len(it) for it in part.values()} == {rows}
    text = np.vectorize(bytes.decode, [object])
    return {name: (text(it) if it.dtype == object else it).tolist() for name, it in whole.items()}


def _with_bytes(value):
    return base64.b64decode(value["b64"]) if "b64" in value else value


if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(["tpuflow", "jax", "jaxlib", "flax", "PIL", "pyarrow"]))
    json.dump([outputs_of(*it) for it in json.load(sys.stdin, object_hook=_with_bytes)], sys.stdout)
