"""A convolutional network whose depth follows the image's size."""

import itertools
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count, Share
from tpuflow.models.contracts import ModelConfig, Signature

LAST_SIDE = 7  # stages halve the image until it is no larger
MAX_DOUBLINGS = 3  # of the channels


class CnnConfig(ModelConfig):
    width: Count = 32
    stages: Annotated[int, Field(ge=1, le=16)] | None = None
    hidden: Count = 256
    dropout: Share = 0.25

    def fit(self, signature: Signature) -> Self:
        side = max(signature.image("cnn")[:2])
        needed = next(n for n in itertools.count(2) if _halved(side, n) <= LAST_SIDE)
        return self.model_copy(update={"stages": self.stages or needed})


class Cnn(nnx.Module):
    Config = CnnConfig
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "small": {},
        "base": {"width": 64, "hidden": 512},
        "large": {"width": 128, "hidden": 1024},
    }

    def __init__(
        self, config: CnnConfig, signature: Signature, *, dtype: Any, rngs: nnx.Rngs
    ) -> None:
        assert config.stages
        height, width, colours = signature.image("cnn")
        channels = [config.width << min(stage, MAX_DOUBLINGS) for stage in range(config.stages)]
        self.convolutions = nnx.List(
            [
                nnx.Conv(a, b, (3, 3), dtype=dtype, rngs=rngs)
                for a, b in itertools.pairwise([colours, *channels])
            ]
        )
        features = _halved(height, config.stages) * _halved(width, config.stages) * channels[-1]
        self.hidden = nnx.Linear(features, config.hidden, dtype=dtype, rngs=rngs)
        self.dropout = nnx.Dropout(config.dropout, rngs=rngs)
        self.head = nnx.Linear(config.hidden, signature.outputs, dtype=dtype, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.dropout(self.embedding(images)))

    def embedding(self, images: jax.Array) -> jax.Array:
        x = images
        for convolution in self.convolutions:
            x = nnx.relu(_max_pool(convolution(x)))
        x = self.dropout(x.reshape(len(x), -1))
        return nnx.relu(self.hidden(x))


def _halved(side: int, times: int) -> int:
    return -(-side // 2**times)


def _max_pool(x: jax.Array) -> jax.Array:
    """Pool by reshaping, whose gradient is a plain mask and not a windowed scatter."""
    rows, height, width, channels = x.shape
    x = jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)))
    return x.reshape(rows, _halved(height, 1), 2, _halved(width, 1), 2, channels).max((2, 4))
