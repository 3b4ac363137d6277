"""The settings under `model.lora`."""

from typing import Annotated, Literal

from pydantic import Field

from tpuflow.config.values import Names, Positive, Share
from tpuflow.core.manifests import Record

Rank = Annotated[int, Field(ge=0, le=4096)]
BaseType = Literal["float32", "bfloat16", "int8", "int4"]


class LoraSettings(Record):
    rank: Rank = 0
    """Above 0, only [adapters](fine-tuning.md#lora) of this rank are trained."""
    alpha: Positive | None = None
    """They are scaled by `alpha / rank`. By default, twice the rank."""
    targets: Names = ()
    """The projections that get one, such as `[q_proj, v_proj]`. By default all."""
    dropout: Share | None = None
    """Of their inputs. By default none."""
    base: Literal["auto", "float32", "bfloat16", "int8", "int4"] = "auto"
    """How the frozen weights are held. `auto` is bfloat16 wherever that changes no result."""
    adapter: str = ""
    """A PEFT adapter to go on training: its folder, or `hf:OWNER/NAME`."""

    @property
    def is_on(self) -> bool:
        return bool(self.rank or self.adapter)
