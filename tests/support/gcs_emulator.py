"""Runs gcp-storage-emulator, mended in two places where it differs from GCS."""

import runpy
from email.parser import BytesParser

from gcp_storage_emulator import server
from gcp_storage_emulator.handlers import objects

download = objects.download


def download_with_generation(request, response, storage, *arguments, **options):
    """TensorStore fails without the header, whenever timing has it read a manifest again."""
    download(request, response, storage, *arguments, **options)
    if response.status < 300:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


class UploadParser(BytesParser):
    """gcsfs ends an upload with a bare LF. A parser of mail drops the file's last CR with it."""

    def parsebytes(self, text, headersonly=False):
        boundary = super().parsebytes(text, headersonly=True).get_boundary().encode()
        if b"--" + boundary + b"\r\n" not in text:
            text = text.replace(b"\n--" + boundary + b"--", b"\r\n--" + boundary + b"--")
        return super().parsebytes(text, headersonly)


if __name__ == "__main__":
    objects.download = download_with_generation
    server.BytesParser = UploadParser
    runpy.run_module("gcp_storage_emulator", run_name="__main__")
