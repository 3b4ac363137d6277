# Contact maps, by a pair head on the model of proteins.yaml, which must run first.
# Needs the extra `proteins`.
name: contacts
task: contacts
data:
  source: data/public/structures/
  length: 96
model:
  init_from: tpuflow-storage/models/proteins/   # its champion
  options: {pair_width: 16, pair_depth: 3}
train:
  steps: 600
  batch_size: 4
  learning_rate: 2e-3
checkpoint:
  every_steps: 100
