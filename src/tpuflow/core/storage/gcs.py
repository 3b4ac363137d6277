"""Google Cloud Storage, with the application default credentials."""

import os

import fsspec.config
from gcsfs.core import GCSFileSystem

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
