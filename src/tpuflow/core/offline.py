"""Keeps Google's and Amazon's libraries from probing a cloud metadata address."""

OFFLINE_ENVIRONMENT = {
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "TPU_SKIP_MDS_QUERY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "GCSFS_NO_TELEMETRY": "1",
}
