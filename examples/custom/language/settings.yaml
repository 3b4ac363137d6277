name: small-gpt
task: language
data: {source: "gpt:Sums", length: 32}
model: {name: "gpt:Gpt"}
train: {steps: 1500, batch_size: 32, learning_rate: 0.003}
predict: {source: "gpt:Questions", max_new_tokens: 4}
