# A protein language model, from masked residues. Run data/public.py first.
name: proteins
task: masked
data:
  source: data/public/proteins.fasta.gz
  length: 128
  test_share: 0.03
  validation_share: 0.005
model:
  name: bert
  options: {width: 64}
train:
  steps: 1500
  batch_size: 32
  learning_rate: 2e-3
checkpoint:
  every_steps: 500
