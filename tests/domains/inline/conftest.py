import os
import shutil
import sys
from pathlib import Path

import pytest

import playout
from examples.inline import write_project
from playout.domains import inline


@pytest.fixture(autouse=True, scope="session")
def _compilers():
    for name in ("clang-22", "clang-19", "ld.lld-22", "ccache", "sccache"):
        if not shutil.which(name):
            (pytest.fail if os.environ.get("PLAYOUT_REQUIRE_CLANG") else pytest.skip)(
                f"{name} is not installed"
            )


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    for name in ("CLANG", "LOG", "POLICY", "VERBOSE", "TIMEOUT"):
        monkeypatch.delenv(f"PLAYOUT_{name}", raising=False)


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("sources") / "shop", parts=4)


@pytest.fixture(scope="session")
def corpus(sources, tmp_path_factory):
    out = tmp_path_factory.mktemp("made") / "corpus"
    inline.corpus(*sources, out=out, clang="clang-22")
    return out


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    """playout-cc as pip writes it, for this copy of the package."""
    path = tmp_path_factory.mktemp("bin") / "playout-cc"
    path.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(Path(playout.__file__).parents[1])!r})\n"
        "from playout.domains.inline.launcher import main\nsys.exit(main())\n"
    )
    path.chmod(0o755)
    return str(path)
