"""Opens Parquet from a Python file."""

from typing import IO

import pyarrow.parquet as pq


def opened(file: IO[bytes], footer: pq.FileMetaData | None = None) -> pq.ParquetFile:
    """Arrow's threads must not read ahead: one that still holds Python's bytes when the
    interpreter ends aborts the process."""
    return pq.ParquetFile(file, metadata=footer, pre_buffer=False, page_checksum_verification=True)
