"""What the server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0025, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter(
            "tpuflow_requests", "Requests to predict.", ["protocol", "code"], registry=own
        )
        self.seconds = Histogram(
            "tpuflow_request_seconds", "Their time.", ["protocol"], buckets=_SECONDS, registry=own
        )
        self.rows = Counter(
            "tpuflow_rows", "Rows that got a prediction or an error.", ["outcome"], registry=own
        )
        self.batch_rows = Histogram(
            "tpuflow_batch_rows", "Rows in a batch.", buckets=(1, 2, 4, 8, 16, 32), registry=own
        )
        self.unusual = Counter(
            "tpuflow_unusual_values", "Values unlike any in training.", ["column"], registry=own
        )
        self.load_failures = Counter(
            "tpuflow_load_failures", "Failed attempts to load the champion.", registry=own
        )
        self._version = Gauge(
            "tpuflow_model_info", "The version that is served.", ["version"], registry=own
        )

    def serves(self, version: str) -> None:
        self._version.clear()
        if version:
            self._version.labels(version).set(1)
