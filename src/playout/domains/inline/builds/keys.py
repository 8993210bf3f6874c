"""What an exported launcher knows a command by. `cc.sh` computes the same.

A key leaves out paths and definitions, which differ from one checkout to the next. What they and the headers
do to the code shows in clang's questions, which the launcher checks afterwards.
"""

import hashlib
import os
import re
from collections.abc import Iterable

_SHAPING = re.compile(r"(?:-[fm]|--target=)[^/]*")
_COSMETIC = re.compile(r"diagnostics|ansi-escape|prefix-map|^-f(?:time|proc)-")


def key(version: str, arguments: Iterable[str], level: str, content: bytes) -> str:
    """`content` is a compile's source, or the name of a link's output. A link has no `level`."""
    flags = "".join(
        f" {word}" for word in arguments if _SHAPING.fullmatch(word) and not _COSMETIC.search(word)
    )
    return hashlib.sha256(os.fsencode(f"{version}{flags} {level}\n") + content).hexdigest()[:32]
