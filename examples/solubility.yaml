# How well molecules dissolve in water, tested on scaffolds that training has not met.
# Needs the extra `molecules`. Run data/public.py first.
name: solubility
task: regress
data:
  source: data/public/solubility.csv
  label: solubility
  length: 48           # heavy atoms at most
  test_share: 0.2
model:
  name: gnn
train:
  steps: 2000
  batch_size: 32
  learning_rate: 2e-3
promote:
  metric: rmse
