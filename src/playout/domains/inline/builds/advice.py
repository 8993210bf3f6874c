"""What PLAYOUT_POLICY names: tuned decisions, a trained policy, both or neither."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from playout.domains.inline.compiler.clang import Answer
from playout.domains.inline.decisions import MANIFEST
from playout.errors import InputError

if TYPE_CHECKING:
    from playout.domains.inline.network import Network


def named_paths() -> list[Path]:
    setting = os.environ.get("PLAYOUT_POLICY", "")
    names = [setting] if Path(setting).exists() else setting.split(os.pathsep)
    paths = [Path(name) for name in names if name]
    for path in paths:
        if not path.exists():
            advice = "" if path.is_absolute() else "; builds change folder, so give an absolute path"
            raise InputError(f"PLAYOUT_POLICY names {path}, which does not exist{advice}")
    return [path.parent if path.name == MANIFEST else path for path in paths]


class Advice:
    """As an advisor, it is the policy for code with these `flags`. NumPy is imported once it is asked."""

    def __init__(self, flags: Sequence[str]) -> None:
        self.flags, self.policy, self.tuned = flags, None, None
        for path in named_paths():
            if (path / MANIFEST).exists():
                self.tuned = path
            else:
                self.policy = path

    @cached_property
    def network(self) -> "Network":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # starting its threads takes longer than they save
        from playout.domains.inline.network import Network

        return Network.load(self.policy, self.flags)

    def __call__(self, names: Sequence[str]) -> Answer:
        return self.network(names)
