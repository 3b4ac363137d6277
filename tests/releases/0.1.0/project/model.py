"""A plain Flax module. tpuflow shards it, and switches it between training and evaluation."""

from flax import nnx


class Net(nnx.Module):
    # tpuflow fills in input_shape, outputs and rngs. The rest comes from model.options.
    def __init__(self, input_shape, outputs, rngs, width=32):
        self.first = nnx.Conv(input_shape[-1], width, (3, 3), rngs=rngs)
        self.second = nnx.Conv(width, 2 * width, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(2 * width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(2 * width, outputs, rngs=rngs)

    def __call__(self, images):
        x = nnx.relu(self.first(images))
        x = nnx.relu(self.norm(self.second(x)))
        return self.head(self.dropout(x.mean((1, 2))))
