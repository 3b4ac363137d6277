# Fashion-MNIST from Debian's package dataset-fashion-mnist. With a network and tpuflow's
# `tensorflow` extra, `source: tfds:fashion_mnist` and no `manual_dir` download it instead.
name: fashion-mnist
accelerator: cpu-1
data:
  source: tfds:fashion_mnist.py
  manual_dir: /usr/share/datasets/fashion-mnist
  validation_share: 0.05
model:
  name: cnn
train:
  steps: 4000
  batch_size: 128
  learning_rate: 3e-3
  augment: none
checkpoint:
  every_steps: 500
promote:
  metric: accuracy
  threshold: 0.92
