"""What differs between fsspec's file systems."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from fsspec import AbstractFileSystem

# S3 joins at most 10,000 parts into a file. The rest are for what the expected size leaves out.
_PARTS = 8000
_USUAL_PART = 50 * 2**20


def is_object_store(fs: AbstractFileSystem) -> bool:
    """True for S3, GCS and Azure, which show a file only once it is closed. HDFS and others show it as it grows."""
    return bool(fs.async_impl)


def part_size(expected_size: int) -> int | None:
    """The size of an upload's parts in whole mebibytes, or None for the file system's default."""
    return -(-expected_size // (_PARTS * 2**20)) * 2**20 if expected_size > _PARTS * _USUAL_PART else None


@contextmanager
def upload(fs: AbstractFileSystem, path: str, expected_size: int) -> Iterator[IO[bytes]]:
    """Closing the file publishes it, under adlfs also with ``autocommit=False``. So after an error it is never closed."""
    file = fs.open(path, "wb", block_size=part_size(expected_size))
    try:
        yield file
        file.close()
    except BaseException:
        with suppress(Exception):  # The first error is the one to tell, and the next save drops what is left.
            file.discard()
        file.closed = True  # Or the garbage collector would close it.
        raise


def drop_unfinished_uploads(fs: AbstractFileSystem, path: str) -> None:
    """S3 keeps, and charges for, the parts that a killed job has sent for a file or for those in a folder."""
    if not hasattr(fs, "abort_mpu"):
        return
    bucket, key, _ = fs.split_path(path)
    after: dict[str, str] = {}
    while True:
        page = fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key, **after)
        for found in page.get("Uploads", ()):
            if re.fullmatch(rf"{re.escape(key)}(/[^/]+)?", found["Key"]):
                fs.abort_mpu(bucket, found["Key"], found["UploadId"])
        if not page.get("IsTruncated"):
            return
        after = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}


def move(fs: AbstractFileSystem, source: str, target: str) -> None:
    if is_object_store(fs) or type(fs).mv is AbstractFileSystem.mv:  # That `mv` takes "[" in a name for a pattern.
        fs.cp_file(source, target)
        fs.rm_file(source)
    else:
        fs.mv(source, target)
