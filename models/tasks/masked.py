"""The task `masked`: tokens that are hidden, from those on both sides of them."""

import jax.numpy as jnp

from tpuflow.core.mixing import scramble
from tpuflow.core.schema import NO_TARGET, TEXT, input_column
from tpuflow.models.contracts import SALT, Arrays
from tpuflow.models.tasks.inputs import of_tokens
from tpuflow.models.tasks.language import Language, Targets

# One of every so many neighbours is hidden. Their count is then fixed, and only they need logits.
GROUP = 7


class Masked(Language):
    def model_inputs(self, batch: Arrays) -> Arrays:
        return self._masked(batch)[0]

    def targets(self, batch: Arrays) -> Targets:
        return self._masked(batch)[1]

    def _masked(self, batch: Arrays) -> tuple[Arrays, Targets]:
        """Outside training the places follow from the row, and every one holds the mask."""
        column = self.row.inputs[TEXT]
        assert column.mask_token is not None
        tokens, targets, segments = batch[input_column(TEXT)].swapaxes(0, 1)
        length = tokens.shape[1]
        salt = batch[SALT] if SALT in batch else scramble(tokens.astype(jnp.uint32), 0).sum(1)
        starts = jnp.arange(0, length, GROUP)
        noise = scramble(salt, 0)[:, None] + starts.astype(jnp.uint32)
        sizes = jnp.minimum(GROUP, length - starts).astype(jnp.uint32)
        places = starts + (scramble(noise, 1) % sizes).astype(jnp.int32)
        truth = jnp.take_along_axis(targets, places, 1)
        shown = jnp.full_like(truth, column.mask_token)
        if SALT in batch:  # as in BERT, so that the model cannot trust the tokens that it is shown
            tenth, other = scramble(noise, 2) % 10, scramble(noise, 3) % column.vocabulary
            shown = jnp.select([tenth == 0, tenth == 1], [truth, other.astype(jnp.int32)], shown)
        group = jnp.arange(length) // GROUP
        is_hidden = (places[:, group] == jnp.arange(length)) & (targets != NO_TARGET)
        tokens = jnp.where(is_hidden, shown[:, group], tokens)
        told = Targets(truth, truth != NO_TARGET, jnp.take_along_axis(segments, places, 1), places)
        return of_tokens(tokens, segments), told
