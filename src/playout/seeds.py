"""Every random stream is named by a seed and a path of keys, so no generator's state is ever stored."""

import hashlib
import json


def derive_seed(seed: int, *keys: str | int) -> int:
    """A 63-bit seed for the stream that `keys` name, such as `derive_seed(seed, "update", 12)`."""
    digest = hashlib.sha256(json.dumps([seed, *keys]).encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
