"""A plain loop of LoRA with transformers and PEFT, on batches that are in memory already."""

import json
import sys
import time

import peft
import torch
import transformers

rank, rows, length, steps = map(int, sys.argv[2:])
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
model = peft.get_peft_model(base, config).train()
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer, ends = torch.optim.AdamW(trained, 3e-4, fused=True), []
for tokens in torch.randint(base.config.vocab_size, (steps, rows, length)):
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    ends.append(time.time())
print(json.dumps({"ends": ends}))
