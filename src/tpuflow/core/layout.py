"""Where things lie in storage."""

from dataclasses import dataclass

from tpuflow.core.storage import join


@dataclass(frozen=True)
class Layout:
    root: str
    snapshots: str = ""  # the folder of one run's listings, which nothing needs after its end

    def snapshot(self, name: str) -> str:
        return join(self.snapshots or self.findings(), name)

    def listing(self, fingerprint: str) -> str:
        return self.snapshot(f"{fingerprint}.parquet")

    def findings(self) -> str:
        return join(self.root, "listings")

    def finding(self, name: str) -> str:
        return join(self.findings(), f"{name}.json")

    def tfds(self, fingerprint: str) -> str:
        return join(self.root, "tfds", fingerprint)

    def tokenizer(self, fingerprint: str, *path: str) -> str:
        return join(self.root, "tokenizers", fingerprint, *path)

    def lookups(self, fingerprint: str, *path: str) -> str:
        return join(self.root, "lookups", fingerprint, *path)

    def fetched(self, fingerprint: str, *path: str) -> str:
        """The rows of a source of the user's own."""
        return join(self.root, "fetched", fingerprint, *path)

    def inputs(self, *path: str) -> str:
        """Copies of the upstream artifacts that were runs' sources."""
        return join(self.root, "inputs", *path)

    def imported(self, fingerprint: str) -> str:
        return join(self.root, "imports", fingerprint)

    def bases(self, *path: str) -> str:
        """The frozen weights that LoRA's checkpoints share."""
        return join(self.root, "bases", *path)

    def compiled(self, fingerprint: str) -> str:
        return join(self.root, "compiled", fingerprint)

    def shards(self, *path: str) -> str:
        return join(self.root, "shards", *path)

    def dataset(self, fingerprint: str, *path: str) -> str:
        return join(self.root, "datasets", fingerprint, *path)

    def datasets(self) -> str:
        return join(self.root, "datasets")

    def runs(self) -> str:
        return join(self.root, "runs")

    def cleaning(self, *path: str) -> str:
        return join(self.root, "cleaning", *path)

    def run(self, run_id: str, *path: str) -> str:
        return join(self.root, "runs", run_id, *path)

    def models(self, name: str, *path: str) -> str:
        return join(self.root, "models", name, *path)

    def predictions(self, run_id: str) -> str:
        return join(self.root, "predictions", run_id)

    def ledger(self, fingerprint: str, *path: str) -> str:
        return join(self.root, "ledgers", fingerprint, *path)

    def result(self, kind: str, *path: str) -> str:
        """What one run has worked out, and any other may use."""
        return join(self.root, "results", kind, *path)
