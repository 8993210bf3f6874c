"""Turn a question about a list of numbers into a program, told only whether the program's answer is right.

Many wrong programs give it too. A held-out check on other lists counts those as lucky.
Run: playout task train examples/programs.py:task
"""

import random
import sys

import playout
from playout import PassFail
from playout.domains.custom import TaskConfig

# A program is up to two steps, then an ending. Each has its code, and the ways a question can put it.
STEPS = {
    "even": (lambda xs: [x for x in xs if x % 2 == 0], ["the even ones", "the multiples of two"]),
    "odd": (lambda xs: [x for x in xs if x % 2], ["the odd ones", "the uneven ones"]),
    "high": (lambda xs: [x for x in xs if x >= 10], ["those from ten up", "the big ones"]),
    "low": (lambda xs: [x for x in xs if x < 10], ["those below ten", "the little ones"]),
    "tail": (lambda xs: xs[1:], ["all but the first", "the tail"]),
    "front": (lambda xs: xs[:-1], ["all but the last", "the front"]),
    "next": (lambda xs: [x + 1 for x in xs], ["the successors", "the increments"]),
    "double": (lambda xs: [2 * x for x in xs], ["the doubles", "the products with two"]),
}
ENDINGS = {
    "sum": (sum, ["the sum", "the total"]),
    "count": (len, ["the count", "the length"]),
    "max": (max, ["the largest", "the maximum"]),
    "min": (min, ["the smallest", "the minimum"]),
    "first": (lambda xs: xs[0], ["the first", "the head"]),
    "last": (lambda xs: xs[-1], ["the last", "the final one"]),
}
OTHER_LISTS = [random.Random(seed).choices(range(20), k=6) for seed in range(50)]


def run(program: tuple[str, ...], numbers: list[int]) -> int | None:
    for step in program[:-1]:
        numbers = STEPS[step][0](numbers)
    return ENDINGS[program[-1]][0](numbers) if numbers else None


def verify(problem: dict, program: tuple[str, ...]) -> bool:
    return run(program, problem["numbers"]) == problem["answer"]


def check(problem: dict, program: tuple[str, ...]) -> bool | None:
    """Whether it agrees with the meant program on other lists, as it may when two filters swap."""
    if meant := problem.get("program"):
        return all(run(program, numbers) == run(meant.split(), numbers) for numbers in OTHER_LISTS)
    return None


def features(problem: dict, program: tuple[str, ...]) -> list[float]:
    """Hints for MeRL and BoRL, which learn what each is worth. None says what a word means."""
    idle = sum(verify(problem, program[:i] + program[i + 1 :]) for i in range(len(program) - 1))
    words = len(problem["question"].split())
    return [len(program), abs(len(program) - words / 4), len(program) - len({*program}), idle]


def random_problem() -> dict:
    """The question names the steps from the inside out, or in order."""
    while True:
        program = (*random.sample([*STEPS], random.choice([1, 2, 2, 2])), random.choice([*ENDINGS]))
        numbers = random.choices(range(20), k=6)
        if (answer := run(program, numbers)) is not None:
            break
    phrases = [random.choice((STEPS | ENDINGS)[token][1]) for token in program]
    question = random.choice([f"what is {' of '.join(phrases[::-1])}", f"take {' then '.join(phrases)}"])
    return {"question": question, "numbers": numbers, "answer": answer, "program": " ".join(program)}


def task() -> PassFail:
    train, dev, test = ([random_problem() for _ in range(count)] for count in (400, 60, 1000))
    return PassFail(
        train=train,
        dev=dev,
        test=test,
        context=lambda problem: problem["question"],
        vocabulary=[*STEPS, *ENDINGS],
        stop=ENDINGS,
        max_length=3,
        verify=verify,
        check=check,
        features=features,
        gold=lambda problem: problem.get("program"),
    )


if __name__ == "__main__":
    steps = int(sys.argv[1]) if sys.argv[1:] else None
    print(playout.train(TaskConfig(task=f"{__file__}:task", steps=steps), progress=True).evaluate())
