"""Reading untrusted bytes: memory follows what a file really holds, up to a stated limit."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from cnnbench.errors import BadInput

MIB = 1 << 20
MAX_BYTES = 1024 * MIB
# MNIST compresses 5 to 1. Small files are exempt, since synthetic data can compress far better.
MAX_EXPANSION = 20
EXEMPT_BYTES = 256 * MIB

_DECOMPRESSORS = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}


class TooLarge(Exception):
    """Holds the limit, in bytes, that was passed."""


@contextmanager
def reading(file: object) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one message that names it."""
    try:
        yield
    except TooLarge as error:
        raise BadInput(
            f"Cannot read {file}: its content passes the limit of {error.args[0] // MIB:,} MiB. "
            "If it is a sound archive, unpack it and give the folder; otherwise use a smaller file."
        ) from error
    except MemoryError as error:
        raise BadInput(f"Cannot read {file}: it does not fit in memory. Use a smaller file.") from error
    except (
        OSError,
        ValueError,
        EOFError,
        RuntimeError,  # zipfile's word for an encrypted or unsupported member
        zlib.error,
        lzma.LZMAError,
        tarfile.TarError,
        zipfile.BadZipFile,
    ) as error:
        if isinstance(error, OSError) and error.strerror:
            raise BadInput(f"Cannot read {file}: {error.strerror}. Check the path and its rights.") from error
        cause = str(error).rstrip(".")[:200] or "it ends too early"
        raise BadInput(f"{file} is damaged: {cause}. Replace it with a good copy.") from error


def check_size(size: int, limit: int = MAX_BYTES) -> None:
    if size > limit:
        raise TooLarge(limit)


def unpacked_limit(packed_bytes: int) -> int:
    return min(MAX_BYTES, max(EXEMPT_BYTES, MAX_EXPANSION * packed_bytes))


def read_up_to(stream: IO[bytes] | io.BufferedIOBase, limit: int) -> bytes:
    content = io.BytesIO()
    while chunk := stream.read(MIB):
        content.write(chunk)
        check_size(content.tell(), limit)
    return content.getvalue()


def decompressed(content: bytes) -> bytes:
    """Go by the first bytes, not the name: browsers often gunzip a download and keep its `.gz`."""
    for magic, open_compressed in _DECOMPRESSORS.items():
        if content.startswith(magic):
            with open_compressed(io.BytesIO(content)) as stream:  # type: ignore[operator]
                return read_up_to(stream, unpacked_limit(len(content)))
    return content
