# The quick start: scikit-learn's handwritten digits, on eight virtual CPU devices.
name: digits
accelerator: cpu-8
data:
  source: tfds:tpuflow.datasets.digits:Digits
model:
  name: cnn
train:
  steps: 1000
  batch_size: 64
  learning_rate: 5e-3
checkpoint:
  every_steps: 200
promote:
  metric: accuracy
  threshold: 0.95
