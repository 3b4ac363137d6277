"""A message-passing network over a molecule's bonds (Gilmer et al., 2017)."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Share
from tpuflow.core.molecules import ATOM_FIELDS, PLAIN_BONDS
from tpuflow.core.schema import MOLECULE
from tpuflow.models.blocks import rematerialized_call
from tpuflow.models.contracts import ModelConfig, Signature
from tpuflow.models.runtime import Runtime

USUAL_ATOMS = 20  # which brings a sum over atoms to about 1


class GnnConfig(ModelConfig):
    width: Count = 64
    depth: Annotated[int, Field(ge=1, le=256)] = 3
    dropout: Share = 0.1


class Exchange(nnx.Module):
    def __init__(self, config: GnnConfig, bond_kinds: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        width = config.width
        self.norm = nnx.LayerNorm(width, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear((1 + bond_kinds) * width, width, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)

    def __call__(self, atoms: jax.Array, bonds: jax.Array, runtime: Runtime) -> jax.Array:
        normed = self.norm(atoms)
        heard = jnp.einsum("rikj,rjw->rikw", bonds, normed).reshape(*normed.shape[:2], -1)
        joined = runtime.constrain(jnp.concatenate([normed, heard], -1), "batch")
        hidden = runtime.constrain(nnx.gelu(self.up(joined)), "batch")
        return runtime.constrain(atoms + self.dropout(self.down(hidden)), "batch")


class Gnn(nnx.Module):
    Config = GnnConfig
    uses_runtime = True
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {},
        "base": {"width": 256, "depth": 5},
        "large": {"width": 1024, "depth": 12},
    }

    def __init__(
        self,
        config: GnnConfig,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        width, layer = config.width, {"dtype": dtype, "rngs": rngs}
        self.runtime = runtime
        start = nnx.initializers.normal(len(ATOM_FIELDS) ** -0.5)
        self.embed = nnx.Linear(sum(ATOM_FIELDS.values()), width, kernel_init=start, **layer)
        self.bond_kinds = signature.inputs[MOLECULE].vocabulary or PLAIN_BONDS
        self.exchanges = nnx.List(
            [Exchange(config, self.bond_kinds, **layer) for _ in range(config.depth)]
        )
        self.norm = nnx.LayerNorm(width, **layer)
        self.readout = nnx.Linear(2 * width, width, **layer)
        self.head = nnx.Linear(width, signature.outputs, **layer)

    def __call__(self, molecules: jax.Array) -> jax.Array:
        return self.head(self.embedding(molecules))

    def embedding(self, molecules: jax.Array) -> jax.Array:
        fields, bonds = jnp.split(molecules, [len(ATOM_FIELDS)], -1)
        coded = [
            jax.nn.one_hot(fields[..., n], size) for n, size in enumerate(ATOM_FIELDS.values())
        ]
        atoms, (ends, kinds) = self.embed(jnp.concatenate(coded, -1)), jnp.split(bonds, 2, -1)
        # As matrices, for a TPU multiplies much faster than it gathers.
        ends = jax.nn.one_hot(ends, atoms.shape[1], dtype=atoms.dtype)
        kinds = jax.nn.one_hot(kinds - 1, self.bond_kinds, dtype=atoms.dtype)
        bonds = jnp.einsum("ribk,ribj->rikj", kinds, ends)
        atoms = (runtime := self.runtime).constrain(atoms, "batch")
        for exchange in self.exchanges:
            atoms = rematerialized_call(
                runtime, Exchange.__call__, exchange, (atoms, bonds, runtime), {}
            )
        is_atom = fields[..., :1] > 0
        total = (is_atom * self.norm(atoms)).sum(1)
        pooled = [total / USUAL_ATOMS, total / jnp.maximum(is_atom.sum(1), 1)]
        return self.runtime.constrain(nnx.gelu(self.readout(jnp.concatenate(pooled, -1))), "batch")
