"""ResNet (He et al., 2016), with the stride in a bottleneck's middle, as version 1.5 has it."""

from typing import Annotated, Any, ClassVar, Self

import jax
from flax import nnx
from pydantic import Field

from tpuflow.config.settings import Count
from tpuflow.core.errors import InputError
from tpuflow.models.contracts import Signature
from tpuflow.models.layers.pixels import ImageConfig
from tpuflow.models.runtime import Runtime

SMALL_SIDE = 64  # up to which the usual stem would leave too little of an image
Stages = Annotated[tuple[Count, ...], Field(min_length=1, max_length=16)]


class ResnetConfig(ImageConfig):
    stem: Count = 16
    widths: Stages = (16, 32, 64)
    depths: Stages = (1, 1, 1)
    bottleneck: bool = False
    stem_shrinks: bool | None = None

    def fit(self, signature: Signature) -> Self:
        if len(self.widths) != len(self.depths):
            raise InputError("model.options.depths: needs as many values as widths. Change one.")
        is_large = min(signature.image("resnet")[:2]) > SMALL_SIDE
        shrinks = is_large if self.stem_shrinks is None else self.stem_shrinks
        channels = self.channels_for("resnet", signature)
        return self.model_copy(update={"stem_shrinks": shrinks, "channels": channels})


class Convolution(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, **layer: Any) -> None:
        self.convolution = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            use_bias=False,
            kernel_init=nnx.initializers.he_normal(),
            **layer,
        )
        # Its statistics are those of the whole batch, however many devices share that.
        self.normalization = nnx.BatchNorm(outputs, momentum=0.9, **layer)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.normalization(self.convolution(x))


class Residual(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, narrows: bool, **layer: Any) -> None:
        inner = max(1, outputs // 4)
        shapes = [(inputs, outputs, 3, stride), (outputs, outputs, 3, 1)]
        if narrows:
            shapes = [(inputs, inner, 1, 1), (inner, inner, 3, stride), (inner, outputs, 1, 1)]
        self.layer = nnx.List([Convolution(*shape, **layer) for shape in shapes])
        self.reshapes = inputs != outputs or stride > 1
        if self.reshapes:
            self.shortcut = Convolution(inputs, outputs, 1, stride, **layer)

    def __call__(self, x: jax.Array) -> jax.Array:
        added = x
        for number, convolution in enumerate(self.layer):
            added = convolution(nnx.relu(added) if number else added)
        return nnx.relu(added + (self.shortcut(x) if self.reshapes else x))


def _size(depths: tuple[int, ...], narrows: bool) -> dict[str, Any]:
    widths = [(256 if narrows else 64) << stage for stage in range(4)]
    return {"stem": 64, "widths": widths, "depths": list(depths), "bottleneck": narrows}


class Resnet(nnx.Module):
    Config = ResnetConfig
    uses_runtime = True
    SIZES: ClassVar[dict[str, dict[str, Any]]] = {
        "mini": {},
        "resnet-18": _size((2, 2, 2, 2), False),
        "resnet-34": _size((3, 4, 6, 3), False),
        "resnet-50": _size((3, 4, 6, 3), True),
        "resnet-101": _size((3, 4, 23, 3), True),
        "resnet-152": _size((3, 8, 36, 3), True),
    }

    def __init__(
        self,
        config: ResnetConfig,
        signature: Signature,
        *,
        dtype: Any,
        runtime: Runtime,
        rngs: nnx.Rngs,
    ) -> None:
        assert config.channels
        self.config, self.runtime = config, runtime
        layer, width = {"dtype": dtype, "rngs": rngs}, config.stem
        size, stride = (7, 2) if config.stem_shrinks else (3, 1)
        self.stem = Convolution(config.channels, width, size, stride, **layer)
        self.stages = nnx.List[Any]()
        for stage, (outputs, depth) in enumerate(zip(config.widths, config.depths, strict=True)):
            shapes = [(width, outputs, 2 if stage else 1)] + [(outputs, outputs, 1)] * (depth - 1)
            self.stages.append(nnx.List([Residual(*s, config.bottleneck, **layer) for s in shapes]))
            width = outputs
        self.head = nnx.Linear(width, signature.outputs, **layer)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.head(self.embedding(images))

    def embedding(self, images: jax.Array) -> jax.Array:
        x = nnx.relu(self.stem(self.config.standard(images)))
        if self.config.stem_shrinks:
            x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (block for stage in self.stages for block in stage):
            x = self.runtime.rematerialized(Residual.__call__, nnx.remat)(block, x)
        return x.mean((1, 2))
