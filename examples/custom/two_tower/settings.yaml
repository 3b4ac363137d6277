name: product-search
task: search:Contrastive
data: {source: "search:Clicks"}
model: {name: "search:Towers"}
train: {steps: 300, batch_size: 64, learning_rate: 0.01}
