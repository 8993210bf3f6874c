import subprocess
import time
from pathlib import Path

from playout.domains.inline.compiler.elf import Elf

STORED = Path(__file__).parents[2] / "stored"


def call(*command, **options):
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def text_of(path):
    return Elf(Path(path).read_bytes()).size().text


def fake_clang(script, name="clang-fake"):
    """A compiler that runs some shell, with all its arguments in $all, and is then clang-22."""
    path = Path(name).absolute()
    path.write_text(f'#!/bin/sh\nall="$*"\n{script}\nexec clang-22 "$@"\n')
    path.chmod(0o755)
    return str(path)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError("it did not happen")


def pid_in(path):
    return int(wait_until(lambda: Path(path).exists() and Path(path).read_text().strip()))
