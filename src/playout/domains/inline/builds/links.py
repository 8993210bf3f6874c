"""Linking again with a policy, once the command as given has made its program by plain LTO."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from playout.domains.inline.builds.advice import Advice
from playout.domains.inline.builds.compiles import replace
from playout.domains.inline.builds.log import NO_GAIN, SMALLER, Outcome
from playout.domains.inline.compiler.clang import echo, probe
from playout.domains.inline.compiler.link import Link, asking
from playout.domains.inline.compiler.objects import is_bitcode, is_measurable, read_object, second_of
from playout.domains.inline.compiler.process import run
from playout.domains.inline.decisions import Tuned


def improve(line: Sequence[str], timeout: float) -> Outcome:
    """Link the advised halves of the objects, and keep the smaller program."""
    link = Link.parse(line[1:])
    target = Path(link.output)
    if reason := link.obstacle():
        return Outcome(reason)
    if not (target.is_file() and is_measurable(plain := target.read_bytes())):
        return Outcome("the output is neither an ELF nor a WebAssembly file")
    clang = probe(line[0])
    if not link.uses_lld(clang.path, timeout):
        return Outcome("the linker is not lld; add -fuse-ld=lld")
    inputs = {
        place: (path, [(name, second_of(data)) for name, data in objects])
        for place, path, objects in link.inputs()
        if any(is_bitcode(data) for _, data in objects)
    }
    folder = Advice(()).tuned
    tuned = Tuned(folder, echo) if folder else None
    with tempfile.TemporaryDirectory(prefix="playout-") as name:
        scratch, how = Path(name), ""
        arguments = link.arguments(inputs, scratch)
        if tuned and tuned.linked:
            answers = clang.advise([*arguments, *asking(link.lto)], tuned, timeout, linking=True).answers
            how = f" ({len(answers):,} decisions, {tuned.followed:,} tuned)"
        else:
            run([clang.path, *arguments], timeout)
        advised = link.made_in(scratch).read_bytes()
        before, after = (read_object(each).size().text for each in (plain, advised))
        if after >= before:
            kept = f"kept the plain link: text {before:,} bytes, and {after:,} with the policy{how}"
            return Outcome(NO_GAIN, before, before, kept)
        if (listing := link.map_file) and listing.is_file():
            replace(listing, (scratch / "map").read_bytes())
    replace(target, advised)
    return Outcome(SMALLER, before, after, f"text {before:,} bytes with plain LTO, now {after:,}{how}")
