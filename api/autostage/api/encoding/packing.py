"""Compresses JSON into base64 text, for the documents that travel in a ConfigMap."""

import base64
import zlib

MAX_JSON_BYTES = 64 * 2**20


def pack(document: str) -> str:
    return base64.b64encode(zlib.compress(document.encode())).decode()


def unpack(packed: str) -> bytes:
    """Reverses `pack`, with a size limit since a tenant may have written the text. Raises `ValueError`."""
    inflater = zlib.decompressobj()
    try:
        document = inflater.decompress(base64.b64decode(packed, validate=True), MAX_JSON_BYTES)
    except zlib.error as error:
        raise ValueError(str(error)) from error
    if not inflater.eof:
        raise ValueError(f"it is cut short, or larger than {MAX_JSON_BYTES:,} bytes")
    return document
