"""Keys, and HMAC-SHA256 digests of messages."""

import hmac
import secrets

SECRET_LENGTH = 32  # Bytes.
DIGEST_LENGTH = 32
# The variable in which other launchers keep such a key. A job's own is text, in another variable.
HOROVOD_SECRET_KEY = "_HOROVOD_SECRET_KEY"


def make_secret_key() -> bytes:
    return secrets.token_bytes(SECRET_LENGTH)


def compute_digest(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def check_digest(key: bytes, message: bytes, digest: bytes) -> bool:
    return hmac.compare_digest(digest, compute_digest(key, message))
