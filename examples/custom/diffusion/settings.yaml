name: digit-diffusion
task: diffusion:Denoise
data: {source: "tfds:tpuflow.datasets.digits:Digits"}
model: {name: "diffusion:Denoiser", options: {width: 192}}
train: {steps: 1500, batch_size: 128, learning_rate: 0.002}
