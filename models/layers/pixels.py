"""What a model of images expects of their pixels, which published weights have fixed."""

import jax
import jax.numpy as jnp
import numpy as np

from tpuflow.config.settings import Count, Positive
from tpuflow.core.errors import InputError
from tpuflow.models.contracts import ModelConfig, Signature


class ImageConfig(ModelConfig):
    channels: Count | None = None
    image_size: Count | None = None  # that it was made for
    # For pixels from 0 to 1: one value, or one for each channel.
    pixel_mean: tuple[float, ...] = (0.5,)
    pixel_deviation: tuple[Positive, ...] = (0.5,)

    def channels_for(self, model: str, signature: Signature) -> int:
        given = signature.image(model)[2]
        if given not in (1, self.channels or given):
            raise InputError(
                f"model.options.channels: the model reads {self.channels}, and the images have "
                f"{given}. Choose another model."
            )
        return self.channels or given

    def standard(self, images: jax.Array) -> jax.Array:
        """From pixels between -1 and 1. Grey ones are repeated for each colour."""
        mean, deviation = np.array(self.pixel_mean, "f4"), np.array(self.pixel_deviation, "f4")
        if {*self.pixel_mean, *self.pixel_deviation} != {0.5}:
            images = (images + 1 - 2 * mean) / (2 * deviation)
        return jnp.broadcast_to(images, (*images.shape[:3], self.channels or images.shape[3]))
