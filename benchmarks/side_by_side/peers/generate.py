"""Batched `generate` in transformers, with prompts sorted by length so that little is padding."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

name, source, new_tokens = sys.argv[1:4]
size = int(sys.argv[4]) if sys.argv[4:] else 32
tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
chats = [json.loads(line)["messages"] for line in Path(source).read_text().splitlines()]
texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
began, found, end = time.perf_counter(), {}, tokenizer.eos_token_id
order = sorted(range(len(texts)), key=lambda at: len(tokenizer.encode(texts[at])))
for first in range(0, len(order), size):
    chosen = order[first : first + size]
    batch = tokenizer([texts[at] for at in chosen], padding=True, return_tensors="pt")
    with torch.inference_mode():
        rows = model.generate(**batch, max_new_tokens=int(new_tokens), do_sample=False)
    for at, row in zip(chosen, rows[:, batch["input_ids"].shape[1] :].tolist(), strict=True):
        found[at] = row[: row.index(end) + 1] if end in row else row
tokens = [found[at] for at in range(len(texts))]
print(json.dumps({"tokens": tokens, "generating": time.perf_counter() - began}))
