"""SFT, DPO, rewards and tools on SmolLM2-135M-Instruct, beside TRL.

    python benchmarks/post_training.py [sft] [dpo] [sums] [calculator] [--seeds 0 1] [--threads N]

Each contender has a new process. Both tune LoRA adapters of rank 8 on every linear layer, in float32.
"""

import argparse
import json
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from _chat import Work
from _text import data
from _timing import in_new_process, print_table

import playout
from examples import arithmetic
from playout.api.run import workspace_of
from playout.domains.registry import find_domain
from playout.domains.text import DPOConfig, SFTConfig, TextConfig
from playout.domains.text.rewards.verifiers import exact
from playout.io.folder import RunFolder

MODEL, BATCH, UPDATES = Work.model, 16, 2
GAIN, WINDOW, SUM_STEPS = 0.4, 5, 30
Curve = list[tuple[float, float]]
"""For each update, the processor seconds since loading began, on one thread, and the mean reward."""


def rows_for(method: str, seed: int) -> list[dict[str, Any]]:
    """Questions with people's preferred answers, and for DPO the other answers too."""
    lines = random.Random(seed).sample(data("qa_pairs_train.jsonl").read_text().splitlines(), BATCH * UPDATES)
    columns = {"completion": "chosen"} if method == "sft" else {"chosen": "chosen", "rejected": "rejected"}
    return [
        {"prompt": [{"role": "user", "content": row["prompt"]}]}
        | {name: [{"role": "assistant", "content": row[own].strip()}] for name, own in columns.items()}
        for row in map(json.loads, lines)
    ]


def tokens_in(rows: list[dict[str, Any]]) -> int:
    """Of each prompt with each of its responses."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    texts = [row["prompt"] + reply for row in rows for name, reply in row.items() if name != "prompt"]
    return sum(map(len, tokenizer.apply_chat_template(texts, return_dict=False)))


def our_pass(method: str, seed: int, threads: int) -> tuple[float, float]:
    """The seconds of one pass over the rows, and the process's peak gigabytes."""
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as name:
        run, kind = RunFolder(Path(name, "run")), f"text-{method}"
        path = arithmetic.write(Path(name, "rows.jsonl"), rows_for(method, seed))
        config = SFTConfig(model=MODEL, data=path) if method == "sft" else DPOConfig(model=MODEL, pairs=path)
        config = find_domain(kind).prepare(config, run.data)
        every = "".join((run.data / f"{split}.jsonl").read_text() for split in ("train", "dev", "test"))
        (run.data / "train.jsonl").write_text(every)
        collector, algorithm = workspace_of(kind, config, run, "cpu").untrained().stages[0].start()
        start, rng = time.perf_counter(), torch.Generator()
        for step in range(UPDATES):
            algorithm.update(collector.collect(step, rng), step, rng)
        return time.perf_counter() - start, _peak()


def trl_pass(method: str, seed: int, threads: int, micro_batch: int) -> tuple[float, float]:
    times: list[float] = []
    sizes = {"per_device_train_batch_size": micro_batch, "gradient_accumulation_steps": BATCH // micro_batch}
    _trl(method.upper(), rows_for(method, seed), threads, times.append, {}, max_steps=UPDATES, **sizes)
    return times[-1], _peak()


def _trl(kind: str, rows: list, threads: int, after: Callable, parts: dict, **settings: Any) -> None:
    """`after` gets the seconds so far at the end of each update, and may return True to stop."""
    import datasets
    import peft
    import trl

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, args: object, state: object, control: Any, **_: object) -> None:
            control.should_training_stop |= bool(after(time.perf_counter() - self.start))

    torch.set_num_threads(threads)
    datasets.disable_progress_bars()
    settings |= {"use_cpu": True, "bf16": False, "activation_checkpointing": False}
    settings |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        trainer = getattr(trl, f"{kind}Trainer")(
            model=transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
            args=getattr(trl, f"{kind}Config")(output_dir=folder, **settings),
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(
                r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"
            ),
            callbacks=[Clock()],
            **parts,
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def _peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def speeds(method: str, arguments: argparse.Namespace) -> Iterator[list[object]]:
    for seed in arguments.seeds:
        count, job = tokens_in(rows_for(method, seed)), (method, seed, arguments.threads)
        ours, gigabytes = in_new_process(our_pass, *job)
        yield [seed, "Playout", f"{count / ours:.0f}", f"{gigabytes:.2f}", ""]
        for size in arguments.micro_batches:
            theirs, gigabytes = in_new_process(trl_pass, *job, size)
            yield [
                seed,
                f"TRL, {size} at once",
                f"{count / theirs:.0f}",
                f"{gigabytes:.2f}",
                f"{theirs / ours:.2f}×",
            ]


def our_sums(seed: int) -> tuple[Curve, dict[str, float]]:
    """The curve, whose times include validation, and the result on the held-out sums."""
    find_domain("text")  # the imports are not timed
    curve, start = Curve(), time.process_time()

    def note(step: int, metrics: dict[str, float]) -> None:
        curve.extend([(time.process_time() - start, metrics["train/return"])] if step else [])

    with tempfile.TemporaryDirectory() as folder:
        prompts = arithmetic.write(Path(folder, "sums.jsonl"), arithmetic.small_sums())
        config = TextConfig(
            model=MODEL, prompts=prompts, reward="exact", steps=SUM_STEPS, seed=seed, threads=1
        )
        return curve, _result(playout.train(config, Path(folder, "run"), callbacks=[note]))


def trl_sums(seed: int, goal: float) -> Curve:
    """GRPO with Playout's batch, length and learning rate, and no KL, as is TRL's default. Until `goal`."""
    from trl import GRPOTrainer  # noqa: F401  (the import is not timed)

    curve, rewards, start = Curve(), [], time.process_time()

    def correct(completions: list, answer: list, **_: object) -> list:
        rewards.append(found := exact([], [reply[0]["content"] for reply in completions], answer=answer))
        return found

    def after(seconds: float) -> bool:
        curve.append((time.process_time() - start, statistics.fmean(rewards[-1])))
        return reaching(curve, goal) is not None

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8, "num_generations": 4}
    settings |= {"max_completion_length": 256, "learning_rate": 2e-3, "max_steps": SUM_STEPS, "seed": seed}
    _trl("GRPO", arithmetic.small_sums(), 1, after, {"reward_funcs": correct}, **settings)
    return curve


def reaching(curve: Curve, goal: float) -> tuple[int, float] | None:
    """The first update, and its time, at which the latest few reach the goal. No sum comes twice."""
    for end in range(WINDOW, len(curve) + 1):
        if statistics.fmean(reward for _, reward in curve[end - WINDOW : end]) >= goal:
            return end, curve[end - 1][0]
    return None


def sums(arguments: argparse.Namespace) -> Iterator[list[object]]:
    def words(curve: Curve, goal: float) -> str:
        found = reaching(curve, goal)
        return f"{found[1]:.0f} s, {found[0]} updates" if found else f"not in {curve[-1][0]:.0f} s"

    for seed in arguments.seeds:
        ours, result = in_new_process(our_sums, seed)
        goal = result["initial_reward"] + GAIN
        yield [seed, "Playout", words(ours, goal), _change(result)]
        yield [seed, "TRL", words(in_new_process(trl_sums, seed, goal), goal), ""]


def calculator(seed: int, threads: int) -> dict[str, float]:
    """SFT on 40 demonstrations, and then RL on other sums that have only their answers."""
    usual: dict[str, Any] = {"tools": arithmetic.TOOLS, "seed": seed, "threads": threads}
    shown, prompts, test = arithmetic.calculator_data(seed)
    with tempfile.TemporaryDirectory() as folder:
        first = SFTConfig(model=MODEL, data=shown, chat_template="chatml", batch_size=4, epochs=2, **usual)
        usual |= {
            "model": playout.train(first, Path(folder, "sft")),
            "prompts": prompts,
            "test_prompts": test,
        }
        usual |= {"steps": 60, "eval_every": 60, "learning_rate": 1e-3}
        second = TextConfig(reward="exact", response_length=64, max_turns=2, **usual)
        return _result(playout.train(second, Path(folder, "rl")))


def _result(run: playout.Run) -> dict[str, float]:
    return RunFolder(run.path).read()["result"]


def _change(result: dict[str, float]) -> str:
    gain = "{:+.0f} points ({:.0f} to {:.0f})".format(
        *(100 * result[f"gain{x}"] for x in ("", "_low", "_high"))
    )
    return f"{result['initial_reward']:.0%} → {result['reward']:.0%}, {gain}, of {result['episodes']}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=["sft", "dpo", "sums", "calculator"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4], help="to try in TRL")
    arguments = parser.parse_args()
    for case in arguments.cases:
        if case == "sums":
            print_table("Sums", ["Seed", "", f"To gain {100 * GAIN:.0f} points", "Held out"], sums(arguments))
        elif case == "calculator":
            rows = (
                [seed, _change(in_new_process(calculator, seed, arguments.threads))]
                for seed in arguments.seeds
            )
            print_table("Hard sums with a calculator", ["Seed", "Held out, after SFT → after RL"], rows)
        else:
            header = ["Seed", "", "Tokens/s", "Peak GB", "Playout's speed-up"]
            print_table(case.upper(), header, speeds(case, arguments))
