"""Identities that any process can make without asking the store."""

import hashlib
import os


def random_id() -> int:
    """Positive, and low enough that counting up from it stays inside 63 bits."""
    return (int.from_bytes(os.urandom(8)) >> 2) + 1


def derived_id(*values: object) -> int:
    """A positive 63-bit id that the same values always give. Stores hold these: never change it."""
    digest = hashlib.sha256()
    for value in values:
        data = value if isinstance(value, bytes) else str(value).encode()
        digest.update(len(data).to_bytes(8))
        digest.update(data)
    return (int.from_bytes(digest.digest()[:8]) >> 1) or 1
