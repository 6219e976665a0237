"""Greedy generation beside `transformers`, in one process, on the CPU and in float32. Needs the `compare` extra.

A time is that of one call, from text to text: tokenizing, the prefill and every token. The two sides take turns, and
swap who goes first. Each side's first call is timed apart, with the compilation cache off.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

import jax
import torch
import transformers

from vaultgemma import runs
from vaultgemma.generate import generate_batch

PASSAGE = (
    "The river leaves the mountains near the old border and turns south across a wide plain, where farmers have grown "
    "wheat and barley for two thousand years. Each spring the melting snow lifts it over its banks, and the towns "
    "along it have learned to build their houses on"
)


def timed(call: Callable[[], list[str]]) -> dict[str, Any]:
    wall, cpu, texts = time.perf_counter(), time.process_time(), call()
    return {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "texts": texts}


def compare(sides: dict[str, Callable[[], list[str]]], pairs: int) -> dict[str, Any]:
    first = {name: timed(call) for name, call in sides.items()}
    rounds = [{name: timed(sides[name]) for name in list(sides)[:: (-1) ** pair]} for pair in range(pairs)]
    found: dict[str, Any] = {}
    for name in sides:
        wall, cpu = (statistics.median(pair[name][clock] for pair in rounds) for clock in ("wall", "cpu"))
        seconds = {"seconds": wall, "cpu_seconds": cpu, "first_call_extra_seconds": first[name]["wall"] - wall}
        found[name] = {key: round(value, 2) for key, value in seconds.items()}
    speedups = [round(pair["transformers"]["wall"] / pair["vaultgemma"]["wall"], 2) for pair in rounds]
    same = first["vaultgemma"]["texts"] == first["transformers"]["texts"]
    return found | {"speedup": statistics.median(speedups), "speedup_by_pair": speedups, "same_text": same}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face folder or a hub name")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--pairs", type=int, default=3)
    options = parser.parse_args()

    ours = runs.load_model(options.model, dtype="float32")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_safetensors=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    versions = {library.__name__: library.__version__ for library in (jax, torch, transformers)}
    print(json.dumps(versions | {"cores": os.cpu_count(), "torch_threads": torch.get_num_threads()}))

    for size in options.batches:
        prompts = [PASSAGE.split(" ", 3 * (row % 12))[-1] for row in range(size)]
        counts = {"batch": size}

        def with_ours(prompts: list[str] = prompts) -> list[str]:
            return generate_batch(ours, prompts, max_tokens=options.tokens, temperature=0, batch_size=len(prompts))

        @torch.inference_mode()
        def with_theirs(prompts: list[str] = prompts, counts: dict[str, int] = counts) -> list[str]:
            inputs = tokenizer(prompts, return_tensors="pt", padding=True)
            new = theirs.generate(
                **inputs, max_new_tokens=options.tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
            )[:, inputs.input_ids.shape[1] :]
            counts.update(longest_prompt=inputs.input_ids.shape[1], new_tokens=new.shape[1])
            return tokenizer.batch_decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)

        found = compare({"vaultgemma": with_ours, "transformers": with_theirs}, options.pairs)
        print(json.dumps(counts | found), flush=True)


if __name__ == "__main__":
    main()
