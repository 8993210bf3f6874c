"""Slates against a known truth: whether a lift is real, and how good the lists are.

Name parts (`lift`, `ranking`, `documents`) or single worlds to run only those.
"""

import sys

import _slate_documents
import _slate_lift
import _slate_ranking
from _slate_worlds import LIFT, RANKING

PARTS = {
    "lift": (_slate_lift.main, LIFT),
    "ranking": (_slate_ranking.main, RANKING),
    "documents": (_slate_documents.main, _slate_documents.CASES),
}

if __name__ == "__main__":
    asked = sys.argv[1:] or [*PARTS]
    if unknown := set(asked).difference(PARTS, *(worlds for _, worlds in PARTS.values())):
        raise SystemExit(f"There is no part or world named {min(unknown)!r}.")
    for part, (main, worlds) in PARTS.items():
        if names := [name for name in worlds if part in asked or name in asked]:
            main(names)
