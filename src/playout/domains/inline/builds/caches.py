"""ccache and sccache. They must store the object that the launcher keeps, and miss for a new policy."""

import hashlib
import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from playout.io.version import __version__

NAMES = ("ccache", "sccache")
_INSIDE = "PLAYOUT_STANDS_IN"


def own_folder() -> Path:
    """Where Playout keeps small files for this user. They can be deleted at any time."""
    import platformdirs

    return platformdirs.user_cache_path("playout")


def cache_above() -> Path | None:
    """The cache that started this launcher, unless a launcher had started that."""
    with suppress(OSError):
        parent = Path(f"/proc/{os.getppid()}/exe").readlink()
        if parent.name in NAMES and not os.environ.get(_INSIDE):
            return parent
    return None


def stand_in(compiler: str) -> str:
    """A compiler for the cache to run: the launcher in front of `compiler`. It changes with the policy."""
    found = Path(shutil.which(compiler) or compiler).absolute()
    launcher = shlex.join([str(Path(sys.argv[0]).absolute()), str(found)])
    script = f'#!/bin/sh\n# {_stamp(found)}\n{_INSIDE}=1 exec {launcher} "$@"\n'
    path = _kept(script, found.name)
    os.environ["CCACHE_EXTRAFILES"] = os.pathsep.join(
        filter(None, [os.environ.get("CCACHE_EXTRAFILES"), path])
    )
    return path


def marker(compiler: str) -> str:
    """A header that puts the policy into what ccache hashes, when it has the launcher preprocess a source.

    ccache preprocesses every time if a header mentions the time. Otherwise a hit would never reach us.
    """
    found = Path(shutil.which(compiler) or compiler)
    return _kept(f"/* __TIME__ */\nextern int playout_policy_{_stamp(found)};\n", "policy.h")


def _stamp(compiler: Path) -> str:
    """Of the compiler, Playout, and every file that the launcher's answers come from."""
    from playout.domains.inline.builds.advice import named_paths

    files = [compiler, *Path(__file__).parents[1].glob("*.safetensors")]
    for path in named_paths():
        files += [path] if path.is_file() else [*path.glob("policy/*"), *path.glob("decisions/*.json")]
    facts = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    return hashlib.sha256(ascii([__version__, facts]).encode()).hexdigest()[:32]


def _kept(text: str, name: str) -> str:
    from playout.io.files import atomic

    data = os.fsencode(text)
    path = own_folder() / "compilers" / hashlib.sha256(data).hexdigest()[:32] / name
    if not path.exists():
        with atomic(path) as scratch:
            scratch.write_bytes(data)
            scratch.chmod(0o755)
            os.utime(scratch, (0, 0))  # ccache distrusts a new file, and knows a compiler by its date
    return str(path)
