"""Google Cloud Storage, with the application default credentials."""

import os

import fsspec.config
from gcsfs.core import GCSFileSystem

from tpuflow.core.storage.base import Retention
from tpuflow.core.storage.bucket import Bucket


class Gcs(Bucket):
    VERSION_FIELD = "crc32c"

    def __init__(self) -> None:
        # No cache of listings, because other hosts write too.
        options = {"token": "google_default", "cache_timeout": 0, "use_listings_cache": False}
        if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
            options["token"] = "anon"
            os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", emulator)
        # Orbax opens the bucket by itself: through fsspec, unless TensorFlow is installed.
        os.environ.setdefault("EPATH_USE_TF", "false")
        fsspec.config.conf.setdefault("gcs", options)
        super().__init__(GCSFileSystem(**options))

    def retention(self, uri: str) -> Retention | None:
        name = self._files.split_path(uri)[0]
        bucket = self._files.call("GET", "b/{}", name, json_out=True)
        update = f"Run `gcloud storage buckets update gs://{name}"
        if seconds := int(bucket.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
            policy = f"soft delete for {seconds / 86400:g} days"
            return Retention(policy, f"{update} --clear-soft-delete`.")
        if bucket.get("versioning", {}).get("enabled"):
            return Retention("versioning", f"{update} --no-versioning`, or expire old versions.")
        return None
