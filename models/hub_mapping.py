"""What the modules that speak of a model in Hugging Face's terms have in common.

Each has `FAMILIES`, the model types that it knows; `options_of(config)`; `bare_name(tensor)`, which
undoes the ways in which files differ; `tensor_names(config, weight)`; and `UNUSED` and `COPIES`,
for tensors that no weight needs. For an export it has `config_of(config, row, task)` and
`full_name(config, tensor)`. It may have `STAND_INS`, `STACK`, `tensor_shape`, `exported` and
`module_name`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from tpuflow.core.errors import InputError
from tpuflow.core.validation import validate
from tpuflow.models.contracts import ModelConfig

PREPROCESSOR = "preprocessor_config.json"  # joins the config under this key
LEAVES = {"kernel": "weight", "scale": "weight", "bias": "bias"}
LEAVES |= {"mean": "running_mean", "var": "running_var"}
# What the last words of an architecture's name say of its head.
HEADS = {
    "ForImageClassification": "classify",
    "ForSequenceClassification": "classify",
    "ForMaskedLM": "masked",
    "ForPreTraining": "masked",
    "ForCausalLM": "language",
    "ForConditionalGeneration": "seq2seq",
}
# A Flax kernel's axes, as those of PyTorch's tensor.
KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}


def unsupported(model: str, key: str, value: Any) -> InputError:
    return InputError(
        f"model.init_from: its config.json sets {key} to {value!s:.100}, which {model} does not "
        "implement. Choose a model without it."
    )


def check_only(model: str, config: Mapping[str, Any], only: Mapping[str, Iterable[Any]]) -> None:
    """`only` has options that change the mathematics, with the values that are implemented."""
    for key, values in {"quantization_config": (), "auto_map": ({},), **only}.items():
        if config.get(key) is not None and config[key] not in values:
            raise unsupported(model, key, config[key])


def checked(kind: type[ModelConfig], options: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "model.init_from: its config.json gives an impossible "
    return validate(kind, options, prefix).model_dump(mode="json")


def renamed(config: Mapping[str, Any], names: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    """`names` gives each option's key in the config, and what `transformers` assumes without it."""
    return {ours: config.get(theirs, assumed) for ours, (theirs, assumed) in names.items()}


def pixel_options(config: Mapping[str, Any], mean: Any, deviation: Any) -> dict[str, Any]:
    given = config.get(PREPROCESSOR, {})
    mean, deviation = given.get("image_mean", mean), given.get("image_std", deviation)
    if not given.get("do_normalize", True):
        mean, deviation = 0, 1
    listed = [value if isinstance(value, list) else [value] for value in (mean, deviation)]
    return {"pixel_mean": listed[0], "pixel_deviation": listed[1]}


def head_of(config: Mapping[str, Any]) -> tuple[str, tuple[str, ...]]:
    """Return the task that its head is for, if tpuflow has that, and the classes."""
    name = str((config.get("architectures") or ["ForCausalLM"])[0])
    task = next((task for ending, task in HEADS.items() if name.endswith(ending)), "")
    if task != "classify":
        return task, ()
    labels = config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    if "id2label" not in config and config.get("num_labels") == 1:
        labels = {"0": "LABEL_0"}
    is_single = isinstance(labels, dict) and len(labels) == 1
    if is_single and config.get("problem_type") in (None, "regression"):  # as a reranker's is
        return "regress", ()
    is_plain = config.get("problem_type") in (None, "single_label_classification")
    if not is_plain or not isinstance(labels, dict) or len(labels) < 2:
        return "", ()
    return task, tuple(str(labels.get(str(number), number)) for number in range(len(labels)))


def head_name(config: Mapping[str, Any]) -> str:
    """Empty for a bare encoder."""
    name = str((config.get("architectures") or [""])[0])
    kind = f" for {config['problem_type']}" if config.get("problem_type") else ""
    return f"{name}{kind}"[:100] if "For" in name else ""


def encoder_tensors(
    modules: Mapping[str, str], weight: str, depth: int, stack: str = "encoder"
) -> list[str]:
    """Name each layer's tensor of a stacked weight, as BERT's and ViT's files have them."""
    module = modules[weight.removesuffix("_bias")]
    kind = "bias" if "_bias" in weight else "weight"
    return [f"{stack}.layer.{layer}.{module}.{kind}" for layer in range(depth)]


def tensor_shape(terms: Any, config: Any, weight: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """That of a weight, or of one layer of it, in PyTorch."""
    return getattr(terms, "tensor_shape", usual_shape)(config, weight, shape)


def usual_shape(config: Any, weight: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not weight.endswith(".kernel"):
        return shape
    return tuple(shape[KERNEL_AXES[len(shape)].index(axis)] for axis in range(len(shape)))


def keyed(config: ModelConfig, names: Mapping[str, tuple[str, Any]]) -> dict[str, Any]:
    """The reverse of `renamed`."""
    options = config.model_dump(mode="json")
    return {theirs: options[ours] for ours, (theirs, _) in names.items()}


def no_form(what: str, fix: str) -> InputError:
    return InputError(
        f"--format: no architecture of transformers has {what}. Use the format tpuflow, or {fix}."
    )
