"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import math
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Positive, Share
from tpuflow.models.contracts import Signature
from tpuflow.models.layers import transformer
from tpuflow.models.layers.lora import LoraConfig
from tpuflow.models.layers.pixels import ImageConfig
from tpuflow.models.layers.transformer import Block, Layer, Matrix, head_size_of
from tpuflow.models.runtime import Runtime

PATCHES = (16, 8, 4, 2)
MIN_PATCHES_A_SIDE = 4


class VitConfig(ImageConfig, LoraConfig):
    width: Count = 64
    depth: Annotated[int, Field(ge=1, le=1024)] = 4
    heads: Count = 4
    hidden: Count | None = None
    patch: Count | None = None
    dropout: Share = 0.0
    norm_epsilon: Positive = 1e-6

    def fit(self, signature: Signature) -> Self:
        head_size_of(self.width, self.heads)
        side = min(signature.image("vit")[:2])
        patch = next((p for p in PATCHES if side // p >= MIN_PATCHES_A_SIDE), 1)
        return self.model_copy(
            update={
                "patch": self.patch or patch,
                "hidden": self.hidden or 4 * self.width,
                "channels": self.channels_for("vit", signature),
            }
        )

    def made_for(self, grid: tuple[int, ...]) -> tuple[int, ...]:
        """The patches down and across that it has positions for."""
        return (self.image_size // self.patch,) * 2 if self.image_size and self.patch else grid

    def stretched(self, positions: jax.Array, grid: tuple[int, ...]) -> jax.Array:
        """The positions of published weights, for images of another size."""
        if grid == self.made_for(grid):
            return positions
        square = positions[1:].reshape(*self.made_for(grid), -1)
        square = jax.image.resize(square, (*grid, square.shape[2]), "cubic", antialias=False)
        return jnp.concatenate([positions[:1], square.reshape(-1, square.shape[2])])

    @property
    def block(self) -> Block:
        assert self.hidden
        return Block(
            *(self.width, self.heads, self.heads, self.width // self.heads, self.hidden),
            epsilon=self.norm_epsilon,
            activation="gelu",
            gated=False,
            centred=True,
            qkv_bias=True,
            out_bias=True,
            mlp_bias=True,
            dropout=self.dropout,
            lora=self.lora,
        )


class Vit(nnx.Module):
    Config = VitConfig
    uses_runtime = True
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "mini": {},
        "tiny": {"width": 192, "depth": 12, "heads": 3},
        "small": {"width": 384, "depth": 12, "heads": 6},
        "base": {"width": 768, "depth": 12, "heads": 12},
        "large": {"width": 1024, "depth": 24, "heads": 16},
        "huge": {"width": 1280, "depth": 32, "heads": 16, "patch": 14},
    }

    def __init__(
        self,
        config: VitConfig,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        assert config.patch and config.channels
        self.config, self.runtime = config, runtime
        shape = signature.image("vit")
        self.patch = patch = config.patch
        self.grid = tuple(-(-side // patch) for side in shape[:2])
        tokens = 1 + math.prod(config.made_for(self.grid))
        self.embed = _dense(
            patch * patch * config.channels, config.width, (None, "embed"), dtype, rngs
        )
        self.class_token = nnx.Param(jnp.zeros(config.width))
        self.positions = nnx.Param(0.02 * jax.random.normal(rngs.params(), (tokens, config.width)))
        self.layers = config.block.stack(config.depth, rngs, _xavier)
        self.dropout = transformer.Dropout(config.dropout, rngs=rngs)
        self.norm = nnx.LayerNorm(config.width, epsilon=config.norm_epsilon, dtype=dtype, rngs=rngs)
        self.head = _dense(config.width, signature.outputs, ("embed", None), dtype, rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.embedding(images))

    def embedding(self, images: jax.Array) -> jax.Array:
        x = self.embed(_patches(self.config.standard(images), self.patch))
        first = jnp.broadcast_to(self.class_token[...].astype(x.dtype), x[:, :1].shape)
        positions = self.config.stretched(self.positions[...], self.grid)
        x = jnp.concatenate([first, x], axis=1) + positions.astype(x.dtype)

        def attend(*heads: jax.Array) -> tuple[jax.Array, None]:
            return jax.nn.dot_product_attention(*heads), None

        def layer(x: jax.Array, scanned: Any) -> tuple[jax.Array, None]:
            parts = Layer(self.config.block, self.runtime, *scanned)
            return parts.mlp(parts.attention(x, attend)[0]), None

        x = self.runtime.constrain(x, "batch")
        each = (
            transformer.values_of(self.layers),
            self.dropout.keys(self.config.depth, self.config.lora),
        )
        x = jax.lax.scan(self.runtime.rematerialized(layer), x, each)[0]
        return self.norm(x[:, 0])


def _dense(
    inputs: int, outputs: int, axes: tuple[str | None, str | None], dtype: Any, rngs: nnx.Rngs
) -> nnx.Linear:
    return nnx.Linear(
        inputs,
        outputs,
        dtype=dtype,
        kernel_init=nnx.initializers.xavier_uniform(),
        kernel_metadata={"axes": axes},
        rngs=rngs,
    )


def _xavier(_: str, matrix: Matrix) -> float:
    return (2 / sum(matrix.shape)) ** 0.5


def _patches(images: jax.Array, side: int) -> jax.Array:
    """Cut images into flat squares, padding the last row and column where they fall short."""
    rows, height, width, colours = images.shape
    images = jnp.pad(images, ((0, 0), (0, -height % side), (0, -width % side), (0, 0)))
    grid = images.reshape(rows, -1, side, images.shape[2] // side, side, colours)
    return grid.swapaxes(2, 3).reshape(rows, -1, side * side * colours)
