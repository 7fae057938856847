"""A reinforcement-learning loop: Baton samples, transformers learns, and the new weights go back to Baton.

    baton up --model-path HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/train.py HuggingFaceTB/SmolLM2-135M-Instruct

It needs torch and transformers. The reward is a toy: the share of an answer's characters that are vowels.
"""

import argparse
import json
import os
from urllib.request import Request, urlopen

import safetensors.torch
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "Once upon a time"
SAMPLES, ANSWER_TOKENS = 8, 16


def post(url, body, content_type="application/json"):
    key = os.environ.get("BATON_ADMIN_API_KEY", "")
    headers = {"Content-Type": content_type, "Authorization": f"Bearer {key}"}
    with urlopen(Request(url, body, headers), timeout=600) as reply:
        return json.load(reply)


def sample(url, prompt_ids):
    params = {"n": SAMPLES, "max_new_tokens": ANSWER_TOKENS, "temperature": 1, "ignore_eos": True}
    answers = post(f"{url}/generate", json.dumps({"input_ids": prompt_ids, "sampling_params": params}).encode())
    rewards = torch.tensor([reward(answer["text"]) for answer in answers])
    print(f"version {answers[0]['meta_info']['weight_version']}: mean reward {rewards.mean():.3f}")
    return torch.tensor([prompt_ids + answer["output_ids"] for answer in answers]), rewards


def reward(text):
    return sum(letter in "aeiou" for letter in text) / max(len(text), 1)


def learn(model, optimizer, tokens, rewards):
    """REINFORCE: answers that beat the mean become more likely."""
    logprobs = model(tokens[:, :-1]).logits[:, -ANSWER_TOKENS:].log_softmax(-1)
    answer_logprobs = logprobs.gather(-1, tokens[:, -ANSWER_TOKENS:, None]).sum((1, 2))
    optimizer.zero_grad()
    (-(rewards - rewards.mean()) * answer_logprobs).mean().backward()
    optimizer.step()


def push(url, model, version):
    tensors = {name: tensor.detach().bfloat16() for name, tensor in model.named_parameters()}
    body = safetensors.torch.save(tensors)
    post(f"{url}/update_weights_from_tensor?weight_version={version}", body, "application/octet-stream")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="the model that Baton is serving")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="a router or a worker")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    arguments = parser.parse_args()

    prompt_ids = AutoTokenizer.from_pretrained(arguments.model).encode(PROMPT)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.parameters(), lr=arguments.learning_rate)
    tokens, rewards = sample(arguments.url, prompt_ids)
    for step in range(1, arguments.steps + 1):
        learn(model, optimizer, tokens, rewards)
        push(arguments.url, model, f"step-{step}")
        tokens, rewards = sample(arguments.url, prompt_ids)


if __name__ == "__main__":
    main()
