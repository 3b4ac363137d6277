"""Finds a base model that LoRA could never teach to end an answer."""

import numpy as np

from tpuflow.checkpoints.safetensors import Tensor
from tpuflow.core.errors import InputError
from tpuflow.data.text.chat_tokenizer import ChatTokenizer

NEIGHBOURS = 128
ALIKE = 0.01  # of a usual row's norm


def check_can_end(tokenizer: ChatTokenizer, head: Tensor) -> None:
    """A token that pre-training never met has the same row of the head as other such tokens, or
    none. LoRA leaves the head as it is, so that token's logit can never be the highest."""
    rows = head.shape[0]
    usual = np.linalg.norm(head.read(0, min(rows, 1024)).astype(np.float32), axis=1)
    for token in tokenizer.turn_ends if tokenizer.has_template else ():
        first = max(0, token - NEIGHBOURS)
        near = head.read(first, min(rows, token + NEIGHBOURS)).astype(np.float32)
        row, others = near[token - first], np.delete(near, token - first, 0)
        distance = min(np.linalg.norm(row), np.linalg.norm(others - row, axis=1).min())
        if distance < ALIKE * np.median(usual):
            raise InputError(
                f"model.lora: the chat template ends answers with {tokenizer.name_of(token)}, "
                "which model.init_from was never trained on and LoRA cannot teach. Remove "
                "model.lora, or start from the model's instruction-tuned version."
            )
