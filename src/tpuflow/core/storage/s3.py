"""S3 and servers like it, with the usual `AWS_*` variables or files."""

from s3fs import S3FileSystem

from tpuflow.core.storage.bucket import Bucket


class S3(Bucket):
    VERSION_FIELD = "ETag"

    def __init__(self) -> None:
        # No cache of listings, because other hosts write too.
        super().__init__(S3FileSystem(use_listings_cache=False))
