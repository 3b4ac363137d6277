# Fine-tunes a small BERT to tell a Debian package's section from its description.
# It downloads 90 MB. Run data/public.py first.
name: packages
data:
  source: data/public/packages.csv
  label: section
  length: 24
  validation_share: 0.03
model:
  init_from: hf:sentence-transformers/all-MiniLM-L6-v2
train:
  steps: 300
  batch_size: 32
  learning_rate: 2e-4
checkpoint:
  every_steps: 150
