"""Building a corpus's program with the project's own link, and a record of every decision on the way."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from playout.domains.inline.compiler.calls import in_turn, stem
from playout.domains.inline.compiler.clang import echo, probe
from playout.domains.inline.compiler.elf import Function, Part, Size
from playout.domains.inline.compiler.flags import back_end
from playout.domains.inline.compiler.link import Link, asking
from playout.domains.inline.compiler.objects import read_object
from playout.domains.inline.modules import Corpus, Module, Program
from playout.domains.inline.moves import CostModel, Move, Trace, Variation
from playout.domains.inline.units import Advised, Asked, ByName, Unit, Way, unadvised


@dataclass(frozen=True)
class Build(Trace):
    """The decisions of each module in turn, and then of the link. Its sizes are those of the linked file."""

    stages: list[slice]
    objects: list[bytes]

    def cost(self, model: CostModel) -> float:
        return self.size.text

    def stage(self, number: int) -> Asked:
        sites = self.stages[number]
        return Asked(self.names, self.questions[sites], self.answers[sites], self.calls[sites], "")


class Builder:
    def __init__(self, corpus: Corpus, program: Program, timeout: float) -> None:
        self.corpus, self.program, self.timeout = corpus, program, timeout
        self.clang, self.link = probe(program.compiler), Link.parse(program.arguments, program.folder)

    def build(self, ways: Sequence[Way]) -> tuple[Size, list[Asked]]:
        """With a way for each module, and last one for the link."""
        objects, asked = zip(*(self._compile(n, way) for n, way in enumerate(ways[:-1])), strict=True)
        linked, last = self._link(self.link, objects, ways[-1])
        return read_object(linked).size(), [*asked, last]

    def as_launcher(self, policy: Way) -> tuple[Size, list[Asked]]:
        """With the `policy` for each module that it makes smaller, or that LTO leaves the link to judge."""

        def gains(number: int, module: Module) -> bool:
            return bool(module.lto) or read_object(self._compile(number, policy)[0]).size().text < module.text

        ways = [policy if gains(*each) else Advised(echo) for each in enumerate(self.corpus.modules)]
        return self.build([*ways, Advised(echo)])

    def named(self, stages: Sequence[Asked]) -> Build:
        ways = [ByName(in_turn(stage.answers.tolist())) for stage in stages]
        return self._finish([self._compile(n, way) for n, way in enumerate(ways[:-1])], ways[-1])

    def vary(self, trace: Build, moves: Sequence[Move]) -> Build:
        """Only the modules that ask about a moved function are compiled again."""
        callees, made = {move.callee for move in moves}, []
        for number, sites in enumerate(trace.stages[:-1]):
            if any(call.callee in callees for call in trace.calls[sites]):
                made.append(self._compile(number, ByName(Variation(trace, moves, sites))))
            else:
                made.append((trace.objects[number], trace.stage(number)))
        return self._finish(made, ByName(Variation(trace, moves, trace.stages[-1])))

    def _finish(self, made: Sequence[tuple[bytes, Asked]], way: Way) -> Build:
        objects = [data for data, _ in made]
        linked, last = self._link(self.link.with_symbols(), objects, way)
        stages = [*(asked for _, asked in made), last]
        some = [stage for stage in stages if len(stage.answers)] or stages[:1]
        calls = [call for stage in some for call in stage.calls]
        found = read_object(linked)
        return Build(
            names=some[0].names,
            questions=np.concatenate([stage.questions for stage in some]),
            answers=np.concatenate([stage.answers for stage in some]),
            calls=calls,
            parts=_parts(found.functions(), {name for call in calls for name in call}),
            size=found.size(),
            stages=[slice(*ends) for ends in pairwise([0, *accumulate(len(x.answers) for x in stages)])],
            objects=objects,
        )

    def _compile(self, number: int, way: Way) -> tuple[bytes, Asked]:
        module = self.corpus.modules[number]
        flags = [*back_end(module.flags), *[f"-flto={module.lto}"] * bool(module.lto)]
        return Unit(self.corpus.bitcode(module), flags, self.clang, self.timeout).compile(way)

    def _link(self, link: Link, objects: Sequence[bytes], way: Way) -> tuple[bytes, Asked]:
        made = {module.digest: data for module, data in zip(self.corpus.modules, objects, strict=True)}
        inputs = {
            place: (Path(path), [(name, made.get(key) or self.corpus.object(key)) for name, key in members])
            for place, path, members in self.program.inputs
        }
        way = way if link.lto else unadvised
        with tempfile.TemporaryDirectory(prefix="playout-") as folder:
            arguments = link.arguments(inputs, Path(folder)) + asking(link.lto) * (way is not unadvised)
            asked = way(self.clang, arguments, self.timeout, folder=link.folder, linking=True)
            return link.made_in(Path(folder)).read_bytes(), asked


def _parts(functions: Sequence[Function], called: set[str]) -> dict[str, Part]:
    """A function with several names is shared among those by which the inliner knows it."""
    text: Counter[str] = Counter()
    code: Counter[str] = Counter()
    for function in functions:
        names = {stem(name) for name in function.names}
        for name in (names := names & called or names):
            text[name] += function.text // len(names)
            code[name] += function.code // len(names)
    return {name: Part(text[name], code[name], shared=False) for name in text}
