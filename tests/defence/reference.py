"""The key's construction, from the standard library alone."""

import hashlib
import hmac

from keyfold.defence import Key

SECRET = bytes(range(32))
KEY = Key(SECRET)


def derived(secret, *labels):
    for label in labels:
        secret = hmac.new(secret, b"keyfold/v1/" + str(label).encode(), hashlib.sha256).digest()
    return secret


def uniforms(secret, count):
    stream = hashlib.shake_256(derived(secret, "stream")).digest(8 * count)
    return [((int.from_bytes(stream[i : i + 8], "little") >> 12) + 0.5) / 2**52 for i in range(0, len(stream), 8)]
