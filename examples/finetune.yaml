# Teaches SmolLM2-135M to turn a request into tpuflow settings. It downloads 270 MB.
name: requests
data:
  source: data/requests.jsonl   # made-up prompts and responses; only responses are learnt
  length: 256
  test_share: 0.2
model:
  init_from: hf:HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}               # without this, every weight is trained
train:
  epochs: 0.5
  batch_size: 1
  learning_rate: 1e-3
  log_every: 5
checkpoint: {every_steps: 15}
evaluate: {metrics: [exact_match, rougeL]}   # of generated answers, before and after
predict: {max_new_tokens: 32}
promote: {metric: loss, threshold: 0.5}
