name: "project"
accelerator: cpu-2x4   # two hosts of four virtual devices. For a TPU slice: v5e-16
data:
  source: tfds:tpuflow.datasets.digits:Digits   # or a folder of your own images
model:
  name: model:Net      # the class Net in model.py
  options: {width: 32}
train:
  steps: 200
  batch_size: 64
  learning_rate: 1e-2
checkpoint:
  every_steps: 100
promote:
  threshold: 0.9       # test accuracy
