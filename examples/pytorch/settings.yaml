# A PyTorch script on every host: tpuflow run settings.yaml --pipeline command
name: pytorch-digits
accelerator: cpu-2x1   # two processes here. With PyTorch/XLA in the image: v5e-16
command: python train.py --steps 200
