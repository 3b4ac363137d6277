"""What a published model's generation config asks for. Reading it imports no JAX."""

from collections.abc import Mapping
from typing import Any

from tpuflow.core import progress
from tpuflow.core.errors import InputError

HONOURED = ("eos_token_id", "repetition_penalty", "suppress_tokens", "min_new_tokens")
SAMPLING = ("do_sample", "temperature", "top_k", "top_p")  # for which `predict` has the say
# Each of these changes even a greedy answer, unless it has this value.
_UNIMPLEMENTED: dict[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "min_length": 0,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "sequence_bias", "dola_layers")),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "token_healing")),
}
GENERATION_KEYS = (*HONOURED, *SAMPLING, *_UNIMPLEMENTED, "bos_token_id", "pad_token_id")


def check_generation(generation: Mapping[str, Any], is_published: bool) -> None:
    """A tuned model has no published answers to equal, and must stay of use."""
    for name, plain in _UNIMPLEMENTED.items():
        if (value := generation.get(name)) in (plain, None, []) or value is False:
            continue
        said = (
            f"the model's generation config sets {name} to {value!s:.80}, which is not implemented"
        )
        if is_published:
            raise InputError(f"predict.model: {said}. Name a copy of the model without it.")
        progress.warn(f"{said}, so only its export has that")
