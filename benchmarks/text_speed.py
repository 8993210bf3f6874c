"""RLOO with LoRA on the sentiment setting: CPU time for each episode and peak memory, beside TRL.

Both train distilgpt2 in float32 on one thread, with 4 prompts by 4 responses an update, adapters of rank 8
on every block matrix, and a fixed KL cost. Each turn is a new process, whose first update is untimed.
"""

import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from _text import GPT2, QUERY, RESPONSE, SST2, sentences, setting
from _timing import print_table

PROMPTS, SAMPLES, UPDATES, TURNS = 4, 4, 4, 1
RATE, BETA = 2e-3, 0.1


def ours(folder: Path) -> list[float]:
    from playout.api.run import workspace_of
    from playout.core.backend import generator
    from playout.domains.text import TextConfig
    from playout.domains.text.recipe import prepare
    from playout.io.folder import RunFolder

    sizes = {"batch_size": PROMPTS, "samples_per_problem": SAMPLES, "threads": 1}
    config = TextConfig(**setting(folder), **sizes, learning_rate=RATE, kl_coef=BETA)
    run = RunFolder(folder / "run")
    [stage] = workspace_of("text", prepare(config, run.data), run, "cpu").untrained().stages
    collector, algorithm = stage.start()
    clock = []
    for update in range(UPDATES + 1):
        rng = generator("cpu", update)
        assert algorithm.update(collector.collect(update, rng), update, rng)["length"] == RESPONSE
        clock.append(time.process_time())
    return clock


def trl(folder: Path) -> list[float]:
    import datasets
    import peft
    import transformers
    from trl import RLOOConfig, RLOOTrainer

    tokenizer, reader = map(transformers.AutoTokenizer.from_pretrained, (GPT2, SST2))
    tokenizer.pad_token = tokenizer.eos_token
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(SST2)
    prompts = [tokenizer.decode(tokens[:QUERY]) for tokens in tokenizer(sentences("train"))["input_ids"]]
    clock = []

    @torch.no_grad()
    def sentiment(completions: list[str], **_: object) -> list[float]:
        logits = classifier(**reader(completions, padding=True, return_tensors="pt")).logits
        return ((logits[:, 1] - logits[:, 0]) / 4).tolist()

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            clock.append(time.process_time())

    settings = RLOOConfig(
        output_dir=str(folder),
        per_device_train_batch_size=PROMPTS * SAMPLES,
        num_generations=SAMPLES,
        max_completion_length=RESPONSE,
        generation_kwargs={"min_new_tokens": RESPONSE},
        learning_rate=RATE,
        beta=BETA,
        max_steps=UPDATES + 1,
        disable_dropout=True,
        # Its defaults for these two are slower on a CPU.
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = RLOOTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(GPT2, dtype=torch.float32),
        reward_funcs=sentiment,
        args=settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return clock


def measure(name: str) -> tuple[float, float]:
    """Episodes for each CPU second, and peak gigabytes."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        clock = {"Playout": ours, "TRL": trl}[name](Path(folder))
    rate = UPDATES * PROMPTS * SAMPLES / (clock[-1] - clock[0])
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


if __name__ == "__main__":
    names = ["Playout", "TRL"]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        turns = list(pool.map(measure, names * TURNS))
    found = [[statistics.median(x) for x in zip(*turns[n::2], strict=True)] for n in range(2)]
    rows = [[name, f"{rate:.2f}", f"{peak:.2f}"] for name, (rate, peak) in zip(names, found, strict=True)]
    rows.append(["Ratio", f"{found[0][0] / found[1][0]:.2f}×", f"{found[0][1] / found[1][1]:.0%}"])
    print_table("RLOO with LoRA", ["Trainer", "Episodes/CPU-s", "Peak GB"], rows)
