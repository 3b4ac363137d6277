"""llama.cpp's server with continuous batching, on the same weights and a KV cache in float32."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import requests
import transformers

SLOTS, SLOT_TOKENS = 32, 512


def write_gguf(path: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config, out = model.config, gguf.GGUFWriter(path, "llama")
    out.add_context_length(config.max_position_embeddings)
    out.add_embedding_length(config.hidden_size)
    out.add_block_count(config.num_hidden_layers)
    out.add_feed_forward_length(config.intermediate_size)
    out.add_head_count(config.num_attention_heads)
    out.add_head_count_kv(config.num_key_value_heads)
    out.add_layer_norm_rms_eps(config.rms_norm_eps)
    out.add_rope_freq_base(config.rope_parameters["rope_theta"])
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    out.add_token_merges(list(map(" ".join, merges)))
    out.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for key, weight in model.named_parameters():
        values = weight.detach().numpy()
        if key.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbours, not halves
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        out.add_tensor(names.get_name(key, try_suffixes=(".weight",)), values)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def is_ready() -> bool:
    with contextlib.suppress(requests.ConnectionError):
        return requests.get(f"{address}/health").ok
    return False


def answer(chat: list[dict[str, str]]) -> list[int]:
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    asked = {"prompt": prompt, "n_predict": int(new_tokens), "temperature": 0, "top_k": 1}
    found = requests.post(f"{address}/completion", json=asked | {"return_tokens": True})
    return found.json()["tokens"]


name, source, new_tokens = sys.argv[1:4]
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
chats = [json.loads(line)["messages"] for line in Path(source).read_text().splitlines()]
with socket.create_server(("127.0.0.1", 0)) as probe:
    address = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
with tempfile.TemporaryDirectory() as folder:
    write_gguf(weights := f"{folder}/model.gguf")
    options = f"--port {port} -np {SLOTS} -c {SLOTS * SLOT_TOKENS} -t {os.cpu_count()}"
    command = [
        "llama-server",
        "-m",
        weights,
        "-ctk",
        "f32",
        "-ctv",
        "f32",
        "-kvu",
        *options.split(),
    ]
    with subprocess.Popen(command, stdout=sys.stderr) as server:
        try:
            while server.poll() is None and not is_ready():
                time.sleep(0.1)
            began = time.perf_counter()
            with ThreadPoolExecutor(SLOTS) as pool:
                tokens = list(pool.map(answer, chats))
            print(json.dumps({"tokens": tokens, "generating": time.perf_counter() - began}))
        finally:
            server.terminate()
