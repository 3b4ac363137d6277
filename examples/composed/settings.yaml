name: renewals
data: {label: renewed, id: customer}
model: {name: mlp}
train: {steps: 300}
notify: {webhook: ALERTS_URL}
