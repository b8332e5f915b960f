"""Content digests, used as cache keys and checksums."""

from typing import Any

import xxhash

from crossframe.io.paths import get_filesystem

create_hasher = xxhash.xxh3_128


def compute_digest(content: Any) -> str:
    return create_hasher(content).hexdigest()


def compute_file_digest(path: str) -> str:
    hasher = create_hasher()
    with get_filesystem(path).open(path, "rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()
