"""A small language model that learns to add. Its weights name their axes, and it generates."""

import jax
import jax.numpy as jnp
from flax import nnx


class Sums:
    def parts(self):
        return {"sums": 1}

    def rows(self, part):
        for a in range(40):
            yield from ({"prompt": f"{a}+{b}=", "response": f"{a + b}"} for b in range(40))


class Questions(Sums):
    def rows(self, part):
        yield from ({"prompt": prompt} for prompt in ("2+3=", "17+25=", "30+9="))


def linear(inputs, outputs, axes, **options):
    start = nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)
    return nnx.Linear(inputs, outputs, kernel_init=start, **options)


class Block(nnx.Module):
    def __init__(self, width, heads, **options):
        self.heads = heads
        self.norms = nnx.List([nnx.RMSNorm(width, **options) for _ in range(2)])
        self.qkv = linear(width, 3 * width, ("embed", "heads"), **options)
        self.out = linear(width, width, ("heads", "embed"), **options)
        self.up = linear(width, 4 * width, ("embed", "mlp"), **options)
        self.down = linear(4 * width, width, ("mlp", "embed"), **options)

    def __call__(self, x, visible, cache=None, place=0):
        heads = self.qkv(self.norms[0](x)).reshape(*x.shape[:2], self.heads, -1)
        query, kv = jnp.split(heads, [heads.shape[3] // 3], 3)
        if cache is not None:
            kv = jax.lax.dynamic_update_slice_in_dim(cache, kv, place, 1)
        mixed = jax.nn.dot_product_attention(query, *jnp.split(kv, 2, 3), mask=visible[:, None])
        x += self.out(mixed.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x)))), kv


class Gpt(nnx.Module):
    def __init__(self, vocabulary, max_length, dtype, rngs, width=64, depth=2, heads=4):
        options = {"dtype": dtype, "rngs": rngs}
        self.embed = nnx.Embed(vocabulary, width, **options)
        self.places = nnx.Embed(max_length, width, **options)
        self.blocks = nnx.List([Block(width, heads, **options) for _ in range(depth)])
        self.norm = nnx.RMSNorm(width, **options)
        self.head = linear(width, vocabulary, ("embed", "vocab"), **options)

    def __call__(self, tokens, segments, positions):
        return self.read(tokens, positions, within(segments), [None] * len(self.blocks))[0]

    def prefill(self, tokens, segments, positions, max_new_tokens):
        logits, kept = self.read(tokens, positions, within(segments), [None] * len(self.blocks))
        room = (0, 0), (0, max_new_tokens)
        kept = [jnp.pad(kv, (*room, (0, 0), (0, 0))) for kv in kept]
        return logits[:, -1], (kept, jnp.pad(segments > 0, room), jnp.int32(tokens.shape[1]))

    def decode_step(self, tokens, cache):
        kept, is_real, place = cache
        positions, is_real = is_real.sum(1, keepdims=True), is_real.at[:, place].set(True)
        logits, kept = self.read(tokens[:, None], positions, is_real[:, None], kept, place)
        return logits[:, 0], (kept, is_real, place + 1)

    def read(self, tokens, positions, visible, caches, place=0):
        x, kept = self.embed(tokens) + self.places(positions), []
        for block, cache in zip(self.blocks, caches, strict=True):
            x, kv = block(x, visible, cache, place)
            kept.append(kv)
        return self.head(self.norm(x)), kept


def within(segments):
    """A token sees those before it in its own document."""
    return jnp.tril(segments[:, :, None] == segments[:, None])
