"""Make a small C++ program smaller than -Oz does: by searching its decisions, and by training a policy.

Run it with `python examples/inline.py`. It needs clang 19 or later, and no data.
`python examples/inline.py FOLDER` only writes the program there, with a Makefile and a CMakeLists.txt.
"""

import sys
import tempfile
from pathlib import Path

import playout
from playout.domains import inline

HEADER = """
extern "C" int printf(const char *, ...);
template <int N> struct Log {
  int total = 0;
  void add(int x) { total += x * N; if (total % 7 == 0) printf("%d is round\\n", total); }
  void show(const char *name) { printf("%s %d: %d\\n", name, N, total); }
  int twice() { return total * 2; }
};
inline void banner(int n) { for (int i = 0; i < n; i++) printf("%d of %d\\n", i, n); printf("--\\n"); }
"""
PART = """#include "log.h"
int part{n}(int x) {{
  Log<{n}> log; Log<{n} + 10> other;
  banner(x); log.add(x); other.add(log.twice()); log.show("part"); other.show("other");
  return other.twice();
}}
"""
WHOLE_PROJECT = {
    "till.cc": """#include "log.h"
inline void stamp(int x) { printf("%d", x); printf("%d %d", 0, 0); }
struct Till { Till() { stamp(1); } ~Till() { stamp(2); } } till;
""",
    "Makefile": "shop: $(patsubst %.cc,%.o,$(wildcard *.cc))\n\t$(CXX) $(CXXFLAGS) $(LDFLAGS) $^ -o $@\n",
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.21)
project(shop CXX)
file(GLOB sources *.cc)
add_executable(shop ${sources})
""",
}


def write_project(folder: Path, parts: int = 5) -> list[Path]:
    numbers = range(1, parts + 1)
    calls = " ".join(f'int part{n}(int); printf("%d\\n", part{n}(count));' for n in numbers)
    files = {f"part{n}.cc": PART.format(n=n) for n in numbers}
    files["main.cc"] = f'#include "log.h"\nint main(int count, char **) {{ {calls} }}\n'
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"log.h": HEADER, **files}.items():
        (folder / name).write_text(text)
    return [folder / name for name in files]


def main(work: Path) -> None:
    print(inline.corpus(*write_project(work / "shop"), out=work / "corpus"))
    print(inline.tune(work / "corpus", out=work / "tuned", rounds=1))
    run = playout.train(inline.InlineConfig(corpus=work / "corpus", search_steps=1, steps=1), work / "run")
    print(f"linked text, held out: {run.evaluate().metrics['linked_text_change']:+.1%} against -Oz")


if __name__ == "__main__":
    if sys.argv[1:]:
        write_project(Path(sys.argv[1]))
        for name, text in WHOLE_PROJECT.items():
            Path(sys.argv[1], name).write_text(text)
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
