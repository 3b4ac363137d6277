"""S3 and servers like it, with the usual `AWS_*` variables or files."""

from s3fs import S3FileSystem

from tpuflow.core.storage.base import Retention
from tpuflow.core.storage.bucket import Bucket

CONNECTIONS = 64  # the client's own 10 would make the threads that read ahead take turns


class S3(Bucket):
    VERSION_FIELD = "ETag"

    def __init__(self) -> None:
        # No cache of listings, because other hosts write too.
        pool = {"max_pool_connections": CONNECTIONS}
        super().__init__(S3FileSystem(use_listings_cache=False, config_kwargs=pool))

    def retention(self, uri: str) -> Retention | None:
        found = self._files.call_s3("get_bucket_versioning", Bucket=self._files.split_path(uri)[0])
        if found.get("Status") != "Enabled":
            return None
        return Retention("versioning", "Suspend it, or expire old versions with a lifecycle rule.")

    def _forget_folder(self, bucket: str, key: str) -> None:
        self._files.call_s3("delete_object", Bucket=bucket, Key=f"{key}/")
