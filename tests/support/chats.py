"""A small tokenizer with a chat template."""

import json

import tokenizers

SPECIAL = ["<s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for m in messages %}{% if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    "<|im_end|>\n{% endif %}{% endfor %}{{ '/' + mode if mode }}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
ASKED, ANSWER = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}


def write_tokenizer(folder, template=CHATML):
    """Of letters, with a few merges, a first token of its own, and an end that chats do not use."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    inner.decoder, alphabet = tokenizers.decoders.ByteLevel(), inner.pre_tokenizer.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet)
    inner.train_from_iterator([" yes assistant user"], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    folder.mkdir()
    inner.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|endoftext|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return inner


def write_llama(folder, dtype="float32", generation=None, **config):
    import torch
    import transformers

    write_tokenizer(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 276}
    shape |= {"num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape | config))
    for weight in model.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder
