"""Score a small model-written task with lm-evaluation-harness, through Baton and through transformers."""

import argparse
import sys
from pathlib import Path

import lm_eval
from lm_eval.tasks import TaskManager

TASK = "baton_facts"
TOLERANCE = 0.01


def log_likelihoods(client: str, **model_args: object) -> list[float]:
    tasks = TaskManager(include_path=str(Path(__file__).parent), include_defaults=False)
    results = lm_eval.simple_evaluate(
        client, model_args, tasks=[TASK], task_manager=tasks, device="cpu", bootstrap_iters=0
    )
    return [score for sample in results["samples"][TASK] for score, _ in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    served = log_likelihoods("local-completions", model=arguments.model, base_url=f"{arguments.url}/v1/completions")
    reference = log_likelihoods("hf", pretrained=arguments.model, dtype="float32")
    worst = max(abs(ours / theirs - 1) for ours, theirs in zip(served, reference, strict=True))
    print(f"{len(served)} log-likelihoods; the largest difference is {worst:.3%}")
    sys.exit(worst > TOLERANCE)


if __name__ == "__main__":
    main()
