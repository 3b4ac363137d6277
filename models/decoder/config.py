"""The options of `decoder`, its named sizes, and the weights that follow from them."""

import math
from typing import Annotated, Any, Self

from pydantic import Field

from tpuflow.config.settings import Count, Positive
from tpuflow.core.errors import InputError
from tpuflow.models.contracts import Signature
from tpuflow.models.cost import CostModel
from tpuflow.models.decoder.cost import cost_model_of
from tpuflow.models.layers.lora import LoraConfig
from tpuflow.models.layers.rope import RopeScaling
from tpuflow.models.layers.transformer import Block, head_size_of, vocabulary_for
from tpuflow.parallel.paged_attention import Heads
from tpuflow.parallel.tuning import LANE


class DecoderConfig(LoraConfig):
    width: Count = 128
    depth: Annotated[int, Field(ge=1, le=1024)] = 2
    heads: Count = 4
    kv_heads: Count | None = None
    head_size: Count | None = None
    hidden: Count | None = None
    vocabulary: Count | None = None
    tied: bool = True
    norm_epsilon: Positive = 1e-5
    rope_theta: Annotated[float, Field(gt=1)] = 10_000
    rope_scaling: RopeScaling | None = None
    no_rope_every: Count | None = None
    max_length: Count | None = None
    window: Count | None = None
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    family: str = ""  # the Hugging Face model type that it came from

    @classmethod
    def changed(cls, base: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """A new `rope_scaling` stretches the length that the model was made for."""
        name, scaling = "original_max_position_embeddings", given.get("rope_scaling")
        earlier = base.get("rope_scaling")
        length = earlier.get(name) if earlier else base.get("max_length") or given.get("max_length")
        if length and isinstance(scaling, dict):
            given = given | {"rope_scaling": {name: length} | scaling}
        return base | given

    def fit(self, signature: Signature) -> Self:
        size = self.head_size or head_size_of(self.width, self.heads, ", or set head_size")
        if self.heads % (self.kv_heads or 1):
            raise InputError(
                f"model.options.kv_heads: {self.kv_heads} does not divide the {self.heads} heads. "
                "Change one of them."
            )
        if size % 2:
            raise InputError(f"model.options.head_size: is {size}, and RoPE needs it even.")
        return self.model_copy(
            update={
                "kv_heads": self.kv_heads or self.heads,
                "head_size": size,
                "hidden": self.hidden or LANE * math.ceil(8 * self.width / 3 / LANE),
                "vocabulary": vocabulary_for(signature, self.vocabulary, self.max_length),
            }
        )

    @property
    def block(self) -> Block:
        shared = {"width", "heads", "kv_heads", "head_size", "hidden", "qk_norm"}
        shared |= {"qkv_bias", "out_bias", "mlp_bias"}
        return Block(**self.model_dump(include=shared), epsilon=self.norm_epsilon, lora=self.lora)

    @property
    def paged_heads(self) -> Heads:
        return Heads(self.depth, self.heads, self.block.kv_heads, self.block.head_size)

    def flops_per_token(self, signature: Signature) -> float:
        """Recomputing does not count, and attention counts only the places that it may look at."""
        matmuls = self.cost_model(signature).matmuls
        return sum(p.flops * (1 + p.backward) for p in matmuls) / signature.length

    def cost_model(self, signature: Signature) -> CostModel:
        return cost_model_of(self, signature.length)


def _llama3(width: int, depth: int, heads: int, hidden: int, *, small: bool) -> dict[str, Any]:
    return {
        "width": width,
        "depth": depth,
        "heads": heads,
        "kv_heads": 8,
        "hidden": hidden,
        "vocabulary": 128_256,
        "tied": small,
        "rope_theta": 500_000,
        "rope_scaling": {"rope_type": "llama3", "factor": 32 if small else 8},
        "max_length": 131_072,
    }


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {},
    "mini": {"width": 256, "depth": 4},
    "small": {"width": 768, "depth": 12, "heads": 12, "kv_heads": 4},
    "medium": {"width": 1024, "depth": 24, "heads": 16, "kv_heads": 4},
    "llama3-1b": _llama3(2048, 16, 32, 8192, small=True),
    "llama3-3b": _llama3(3072, 28, 24, 8192, small=True),
    "llama3-8b": _llama3(4096, 32, 32, 14_336, small=False),
    "llama3-70b": _llama3(8192, 80, 64, 28_672, small=False),
}
