"""Sums as conversations, and a calculator for those that are too hard.

`python examples/arithmetic.py` writes the files that the guides to language models use.
"""

import json
import random
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def calculator(a: int, operation: str, b: int) -> int:
    """Work out a sum.

    Args:
        a: A number.
        operation: One of + - *.
        b: A number.
    """
    return {"+": a + b, "-": a - b, "*": a * b}[operation]


TOOLS = [calculator]
_WORDINGS = {
    "+": [
        "What is {a} + {b}?",
        "Add {a} and {b}.",
        "I had {a} coins and found {b} more. How many have I now?",
    ],
    "-": ["What is {a} - {b}?", "Take {b} from {a}.", "I had {a} coins and lost {b}. How many have I now?"],
    "*": [
        "What is {a} * {b}?",
        "Multiply {a} by {b}.",
        "I have {a} bags of {b} coins. How many coins is that?",
    ],
}


def _row(question: str, answer: int) -> Row:
    return {"prompt": [{"role": "user", "content": question}], "answer": str(answer)}


def small_sums() -> list[Row]:
    """Every sum of two numbers below 30."""
    return [_row(f"What is {a} + {b}?", a + b) for a in range(30) for b in range(a + 1)]


def hard_sums(count: int, seed: int) -> list[Row]:
    """Of numbers with four to six digits. Each row has the `arguments` that solve it."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        b, a = sorted(rng.randrange(10 ** (digits - 1), 10**digits) for digits in rng.choices([4, 5, 6], k=2))
        arguments = {"a": a, "operation": (operation := rng.choice("+-*")), "b": b}
        question = rng.choice(_WORDINGS[operation]).format(a=a, b=b)
        rows.append(_row(question, calculator(**arguments)) | {"arguments": arguments})
    return rows


def demonstration(row: Row) -> Row:
    call = {"type": "function", "function": {"name": "calculator", "arguments": row["arguments"]}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": row["answer"]},
        {"role": "assistant", "content": f"It is {row['answer']}."},
    ]
    return {"messages": row["prompt"] + turns}


def calculator_data(seed: int) -> tuple[list[Row], list[Row], list[Row]]:
    """Demonstrations, sums to practise on, and sums to test on. The last two have only their answers."""
    sums = [{key: row[key] for key in ("prompt", "answer")} for row in hard_sums(260, seed)]
    return [*map(demonstration, hard_sums(40, 100 + seed))], sums[60:], sums[:60]


def worked(row: Row) -> Row:
    return {"messages": [*row["prompt"], {"role": "assistant", "content": f"It is {row['answer']}."}]}


def preference(row: Row) -> Row:
    """The right answer, over one that is off by one."""
    answer = int(row["answer"])
    wrong = answer + random.Random(str(row)).choice([-1, 1])
    return {"prompt": row["prompt"], "chosen": f"It is {answer}.", "rejected": f"It is {wrong}."}


def write(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


if __name__ == "__main__":
    calls, practice, test = calculator_data(seed=0)
    files = {
        "sums.jsonl": small_sums(),
        "demonstrations.jsonl": [*map(worked, small_sums())],
        "pairs.jsonl": [*map(preference, small_sums())],
        "calls.jsonl": calls,
        "hard-sums.jsonl": practice,
        "hard-sums-test.jsonl": test,
    }
    for name, rows in files.items():
        print(f"{write(Path(name), rows)}: {len(rows)} rows")
