"""GRPO with LoRA and a KL cost on SmolLM2-135M-Instruct: speed beside its peers, and memory.

    python benchmarks/text_speed.py [training] [sampling] [memory] [--updates N] [--only NAME ...]

Each contender has a new process, and all the machine's cores. A peer that is not installed is left out.
"""

import argparse
import resource
from collections.abc import Callable, Iterator

import _text_peers as peers
import _text_playout as ours
from _chat import Work, conversations, rate
from _timing import in_new_process, print_table

CONTENDERS = {
    "training": {"Playout": ours.train, "TRL": peers.trl},
    "sampling": {
        "Playout": ours.sample,
        "vLLM": peers.vllm,
        "llama.cpp": peers.llama_cpp,
        "generate": peers.generate,
    },
}


def timed(contender: Callable, updates: int) -> tuple[float, float]:
    """Tokens a second, and the mean length of a reply."""
    work = Work()
    turns = contender(work, conversations(work, updates + 1))
    return rate(turns), sum(turn.tokens for turn in turns) / (updates * work.prompts * work.group)


def speeds(contenders: dict[str, Callable], updates: int) -> Iterator[list[str]]:
    first = None
    for name, contender in contenders.items():
        try:
            speed, length = in_new_process(timed, contender, updates)
        except peers.NotInstalled as reason:
            yield [name, str(reason), "", ""]
            continue
        first = first or speed
        yield [name, f"{speed:.1f}", f"{length:.0f}", f"{first / speed:.2f}×"]


def gigabytes(reply_length: int) -> float:
    """The peak of this process, over loading the model and two updates on 16 replies."""
    work = Work(prompts=2, reply_length=reply_length, stops=False)
    ours.train(work, conversations(work, 2))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=[*CONTENDERS, "memory"])
    parser.add_argument("--updates", type=int, default=1)
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case == "memory":
            rows = ([f"16 × {length}", f"{in_new_process(gigabytes, length):.2f}"] for length in (64, 512))
            print_table("Peak memory", ["Reply tokens in an update", "GB"], rows)
        else:
            chosen = {name: x for name, x in CONTENDERS[case].items() if name in (arguments.only or [name])}
            header = ["", "Reply tokens/s", "Mean length", "The first row's speed-up"]
            print_table(f"GRPO: {case}", header, speeds(chosen, arguments.updates))
