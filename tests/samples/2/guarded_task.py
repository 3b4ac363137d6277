from tpuflow.models import call


class Total:
    def forward(self, models, batch, keys):
        return call(models["model"], batch).sum(-1)

    def loss(self, outputs, labels):
        return (outputs - 1) ** 2

    def predict(self, models, batch, keys):
        return 2 * self.forward(models, batch, keys)
