"""The inline commands."""

from dataclasses import dataclass
from pathlib import Path

from playout.cli.parsing import Command, Options
from playout.domains.inline.config import CorpusConfig, ExportConfig, SummaryConfig, TuneConfig
from playout.io.terminal import counted, shell_path

_NO_LINK = (
    "Linked means these objects alone. A build with libraries, --gc-sections or other flags will gain a "
    "different share.\nFor its exact size, make the corpus from the log of that build (PLAYOUT_LOG)."
)


@dataclass(frozen=True, kw_only=True)
class _Corpus(Options):
    out: Path = Path("corpus")
    """The folder for the corpus."""


@dataclass(frozen=True, kw_only=True)
class _Tune(Options):
    out: Path = Path("tuned")
    """The folder for the decisions."""
    trust_code: bool = False
    """Run the link of a corpus that was made elsewhere. A link can run any program."""


@dataclass(frozen=True, kw_only=True)
class _Export(Options):
    out: Path = Path("inlining")
    """The folder for the script and its answers."""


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
    if corpus.program:
        lines[1:] = [f"To tune them with their link, run: playout inline tune {shell_path(options.out)}"]
    else:
        lines.append(f"To train a policy on them, run: playout inline train {shell_path(options.out)}")
    options.show({"out": str(options.out), "clang": corpus.version, "modules": rows}, "\n".join(lines))


def _tune(config: TuneConfig, options: _Tune) -> None:
    from playout.domains.inline.tuning.autotuner import autotune

    sizes = autotune(config, options.out, show_progress=True, trust_code=options.trust_code)
    use = f"To build with these decisions, set PLAYOUT_POLICY={shell_path(options.out.absolute())}"
    use = f"{_NO_LINK}\n{use}" if sizes.modules else use
    options.show({"out": str(options.out), **vars(sizes), **sizes.totals()}, f"Tuned: {sizes}\n{use}")


def _export(config: ExportConfig, options: _Export) -> None:
    from playout.domains.inline.builds.export import export

    count, script = export(config.tuned, options.out), shell_path(options.out.absolute() / "cc")
    said = f"Wrote the answers of {counted(count, 'command')}. In place of playout-cc, build with: {script}"
    options.show({"out": str(options.out), "commands": count}, said)


def _summary(config: SummaryConfig, options: Options) -> None:
    from playout.domains.inline.builds import log

    options.show(*log.summarise(log.read(config.log)))


COMMANDS = {
    "inline corpus": Command("collect a C or C++ project's bitcode", CorpusConfig, _Corpus, _corpus),
    "inline tune": Command("search one project's inlining decisions", TuneConfig, _Tune, _tune),
    "inline export": Command("write tuned decisions as a shell script", ExportConfig, _Export, _export),
    "inline summary": Command("say what playout-cc did in a build", SummaryConfig, Options, _summary),
}
