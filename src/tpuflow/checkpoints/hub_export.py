"""Writes a stored model as a folder that `transformers` loads, a chunk at a time."""

import itertools

import numpy as np

from tpuflow.checkpoints import safetensors
from tpuflow.checkpoints.hub_files import write_companions, write_json
from tpuflow.checkpoints.stored_weights import head_config, open_weights
from tpuflow.core.errors import InputError
from tpuflow.engine.network import weight_shapes
from tpuflow.models import catalogue
from tpuflow.models.catalogue import plain_task
from tpuflow.runs.model_card import copy_card
from tpuflow.runs.registry import Model

_TABLES = ("embed", "unembed", "head")  # with a row for each token, and too large to read whole


def write_hub_model(model: Model, tokenizer: str, target: str, dtype: str) -> None:
    """`tokenizer` is a folder. `config.json` comes last, so half an export does not load."""
    spec, terms = model.spec.without_lora(), catalogue.hub_terms(model.spec.name)
    if not terms:
        raise InputError(f"--format: a {spec.name} has no Hugging Face form. Use tpuflow.")
    config = spec.make_config()
    described = terms.config_of(config, spec.preprocessing.row, plain_task(spec.task))
    described |= head_config(spec)
    if described.get("problem_type") == "regression":  # or a CrossEncoder would add a sigmoid
        described["sentence_transformers"] = {"activation_fn": "torch.nn.modules.linear.Identity"}
    with open_weights(model) as stored:
        shapes, pieces = dict[str, tuple[int, ...]](), []
        for weight, shape in weight_shapes(spec).items():
            names = terms.tensor_names(config, weight)
            if isinstance(names, str) and weight not in _TABLES:
                tensor = stored.tensor(weight)
                shapes[names] = tensor.shape
                pieces.append(iter([tensor]))
            else:
                shapes |= (
                    {names: shape} if isinstance(names, str) else dict.fromkeys(names, shape[1:])
                )
                pieces.append(stored.merged(weight))
        for name in [name for name in shapes if name.endswith(".running_var")]:
            shapes[name.replace("running_var", "num_batches_tracked")] = ()  # or it is missed
            pieces.append(iter([np.zeros(1)]))
        shapes = {terms.full_name(config, name): shape for name, shape in shapes.items()}
        safetensors.write_tensors(target, shapes, dtype, itertools.chain(*pieces))
    copy_card(model.uri, target)
    described = write_companions(spec, tokenizer, target) | described
    write_json(target, "config.json", described | {"dtype": dtype, "torch_dtype": dtype})
