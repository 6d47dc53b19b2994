"""A delay that looks random, and on which every process agrees."""

from hashlib import blake2b


def delay(name: str, planned: int, longest: int) -> int:
    """Return between 0 and `longest` microseconds."""
    digest = blake2b(f"{planned}:{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) % (longest + 1)
