"""Takes a model's first weights from a checkpoint that Orbax wrote for another program."""

import contextlib
import tempfile
from collections.abc import Container, Iterator, Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp

from tpuflow.checkpoints.pretrained.finding import KEY
from tpuflow.core import progress, storage
from tpuflow.core.errors import InputError
from tpuflow.engine.network import Network, Weights, is_head
from tpuflow.models.layers.lora import SCALES, is_adapter

_OF_OPTIMIZERS = {"opt_state", "optimizer", "mu", "nu", "trace"}
_OF_NO_WEIGHT = {"step", "rngs", "rng", "key", *_OF_OPTIMIZERS}
_USUAL_HOLDERS = {"", "params", "model", "state", "variables", "batch_stats", "weights"}


def load(folder: str, network: Network, names: Container[str]) -> Weights:
    """Each device reads its own share, and nothing but these weights is read."""
    with _opened(folder) as (reader, place, tree):
        found = {name: it for name, it in matched(tree, network).items() if name in names}
        if not found:
            return {}
        wanted = {stored: network.unquantized(name) for name, stored in found.items()}

        def like(path: Any, _: Any) -> Any:
            return wanted.get(_name(path), ocp.PLACEHOLDER)

        item = jax.tree.map_with_path(like, tree)
        how = ocp.checkpoint_utils.construct_restore_args(item)
        try:
            restored = _flat(reader.restore(place, ocp.args.PyTreeRestore(item, restore_args=how)))
        except Exception as error:  # Orbax and TensorStore raise many kinds
            raise _damaged(folder, error) from None
    return {name: restored[stored] for name, stored in found.items()}


def names_in(folder: str, network: Network) -> list[str]:
    """Return the weights that it gives, or refuse it."""
    with _opened(folder) as (_, _, tree):
        return list(matched(tree, network))


def matched(tree: Any, network: Network) -> dict[str, str]:
    """Return the stored name of each weight, but of LoRA's and of a head that has another shape."""
    stored = {name: it.shape for name, it in _flat(tree).items() if hasattr(it, "shape")}
    own = (n for n in network.own_shapes if not (n in network.base and n.endswith(SCALES)))
    shapes = {name: network.unquantized(name).shape for name in own if not is_adapter(name)}
    groups: dict[object, dict[str, str]] = {}  # which may lie apart, as in a TrainState
    for name in shapes:
        collection, _, rest = name.partition(".") if network.is_linen else ("", "", name)
        groups.setdefault((collection, name in (*network.trainable, *network.base)), {})[name] = (
            rest
        )
    found, holders = dict[str, str](), list[str]()
    for names in groups.values():
        holders.append(holder := _holder(list(names.values()), stored))
        found |= {name: holder + rest for name, rest in names.items()}
    for name in sorted(stored.keys() - found.values()):
        is_inside = any(name.startswith(holder) for holder in holders)
        if is_inside and not {"head", *_OF_NO_WEIGHT} & set(name.split(".")):
            raise InputError(
                f"{KEY}: its {name!r:.100} has no place in the model. Make them agree."
            )
    wrong = [name for name in shapes if stored.get(found[name]) != shapes[name]]
    for name in wrong:
        if not is_head(name):
            raise InputError(
                f"{KEY}: {found[name]} has the shape {stored[found[name]]}, and the model needs "
                f"{shapes[name]}. Change model.options, or name a last layer that is to start anew "
                "`head`."
            )
    return {name: it for name, it in found.items() if not (wrong and is_head(name))}


def _holder(names: list[str], stored: Mapping[str, Any]) -> str:
    """Return the prefix under which these names are."""
    needed = [name for name in names if not is_head(name)] or names
    ends = ((it, f".{it}".endswith(f".{name}") and name) for name in needed for it in stored)
    prefixes = {it.removesuffix(name) for it, name in ends if name}
    prefixes = {it for it in prefixes if not _OF_OPTIMIZERS & set(it.split("."))}
    whole = sorted(it for it in prefixes if all(it + name in stored for name in needed))
    if not whole:
        best = max(prefixes, key=lambda it: sum(it + name in stored for name in needed), default="")
        lacking = next(name for name in needed if best + name not in stored)
        raise InputError(
            f"{KEY}: it has no {best + lacking}, but {', '.join(list(stored)[:8]):.500}. Name a "
            "checkpoint of this model."
        )
    usual = [it for it in whole if set(it.split(".")) <= _USUAL_HOLDERS] or whole
    if len(usual) > 1:
        raise InputError(
            f"{KEY}: the model's weights are there under {' and '.join(usual):.300} Save one alone."
        )
    if len(whole) > 1:
        progress.note(f"{KEY} has several copies of the weights, and {usual[0]}* is taken")
    return usual[0]


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[tuple[Any, str, Any]]:
    with tempfile.TemporaryDirectory() as stage, ocp.PyTreeCheckpointer() as reader:
        place = folder if storage.orbax_can_use(folder) else stage
        if place == stage:
            storage.copy_folder(folder, stage)
        try:
            tree = reader.metadata(place).item_metadata.tree
        except Exception as error:
            raise _damaged(folder, error) from None
        yield reader, place, tree


def _damaged(folder: str, error: Exception) -> InputError:
    return InputError(f"{KEY}: Orbax cannot read {folder} ({error!s:.300}). Copy it again.")


def _flat(tree: Any) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _name(path: Any) -> str:
    """NNX keeps each array under `value`, and so does Linen one that has axis names."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
