"""Follow the manual as typed, in a new clone of the last commit, with the `playout` that is on the PATH.

    python .ci/guides.py [--in FOLDER] [PAGE ...]

A block whose first line is a comment with a file's name is saved under that name, and the others are run.
Those marked `unchecked` need a person, a server or the reader's own files. A page may use earlier ones' runs.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = """
    README install gym runs reports learners cluster api own-task maze pass-fail
    slate slate-logs slate-lift slate-serving slate-generators slate-online inline inline-training
    mouselab mouselab-models mouselab-studies
    text text-rewards text-tools
"""
BLOCK = re.compile(r"^```(sh|python|toml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def follow(page: str) -> None:
    names = {"__name__": "__main__"}
    sys.path.insert(0, "")  # as in an interactive session
    path = ROOT / ("README.md" if page == "README" else f"docs/{page}.md")
    for language, code in BLOCK.findall(path.read_text()):
        print(f"\n=== {page}: {code.splitlines()[0]}", flush=True)
        start = time.monotonic()
        if file := re.match(r"# (\S+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "sh":
            with tempfile.NamedTemporaryFile("r") as folder:
                subprocess.run(["bash", "-e", "-c", f"{code}pwd > {folder.name}"], check=True)
                os.chdir(folder.read().strip())
        else:
            exec(code, names)
        print(f"=== {time.monotonic() - start:.0f} s", flush=True)


def stand_in_for_downloads(data: Path, folder: Path) -> None:
    for name in ("mouselab-mdp.csv", "structure"):
        (folder / name).symlink_to(data / "mouselab" / name)
    with (data / "text/movie_ratings_train.jsonl").open() as rows, (folder / "ratings.tsv").open("w") as out:
        ratings = ([row["score"], row["sample"]] for row in map(json.loads, rows))
        csv.writer(out, "excel-tab").writerows([["score", "sample"], *ratings])


def succeeds(page: str) -> bool:
    (process := get_context("fork").Process(target=follow, args=(page,))).start()
    process.join()
    return process.exitcode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", default=PAGES.split())
    parser.add_argument("--in", dest="folder", type=Path, help="where to work; a clone there is used again")
    arguments = parser.parse_args()
    if not ((folder := arguments.folder or Path(tempfile.mkdtemp())) / ".git").exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
        stand_in_for_downloads(Path(os.environ["PLAYOUT_DATA"]).absolute(), folder)
    os.chdir(folder)
    failed = [page for page in arguments.pages if not succeeds(page)]
    sys.exit(f"These pages failed, in {folder}: {' '.join(failed)}" if failed else 0)
