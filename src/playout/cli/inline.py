"""The inline commands."""

from dataclasses import dataclass
from pathlib import Path

from playout.cli.parsing import Command, Options
from playout.domains.inline.config import CorpusConfig, TuneConfig
from playout.io.terminal import counted, shell_path


@dataclass(frozen=True, kw_only=True)
class _Corpus(Options):
    out: Path = Path("corpus")
    """The folder for the corpus."""


@dataclass(frozen=True, kw_only=True)
class _Tune(Options):
    out: Path = Path("tuned")
    """The folder for the decisions."""


def _corpus(config: CorpusConfig, options: _Corpus) -> None:
    from playout.domains.inline.extraction import make_corpus

    corpus = make_corpus(config, options.out, show_progress=True)
    rows = [module.row() for module in corpus.modules]
    lines = [f"Wrote {counted(len(rows), 'module')} from clang {corpus.version} to {options.out}"]
    for split in ("train", "dev", "test"):
        if part := [row for row in rows if row["split"] == split]:
            decisions, text = (sum(row[key] for row in part) for key in ("decisions", "text"))
            projects = ", ".join(dict.fromkeys(row["project"] for row in part))
            figures = f"{len(part):,} of them, {counted(decisions, 'decision')}, {text:,} bytes of text"
            lines.append(f"  {split:<6}{figures} ({projects})")
    lines.append(f"To train a policy on them, run: playout inline train {shell_path(options.out)}")
    options.show({"out": str(options.out), "clang": corpus.version, "modules": rows}, "\n".join(lines))


def _tune(config: TuneConfig, options: _Tune) -> None:
    from playout.domains.inline.autotuner import autotune

    sizes = autotune(config, options.out, show_progress=True)
    use = f"To build with these decisions, set PLAYOUT_POLICY={shell_path(options.out.absolute())}"
    options.show({"out": str(options.out), **vars(sizes), **sizes.totals()}, f"Tuned: {sizes}\n{use}")


COMMANDS = {
    "inline corpus": Command("collect a C or C++ project's bitcode", CorpusConfig, _Corpus, _corpus),
    "inline tune": Command("search one project's inlining decisions", TuneConfig, _Tune, _tune),
}
