"""Google Cloud Storage, with the application default credentials."""

import os

from gcsfs.core import GCSFileSystem

from tpuflow.core.storage.bucket import Bucket


class Gcs(Bucket):
    VERSION_FIELD = "crc32c"

    def __init__(self) -> None:
        token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
        # No cache of listings, because other hosts write too.
        super().__init__(GCSFileSystem(token=token, cache_timeout=0, use_listings_cache=False))
