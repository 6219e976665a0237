"""Time our private step beside JAX Privacy's and Opacus's, each at its best settings, in float32 on one device.

usage: tools/run --extra peers python tools/bench_peers.py [CONFIG]... [--batch-size 64] [--rounds 3]
       tools/run --extra peers python tools/bench_peers.py --chat PREPARED [--model MODEL] [--batch-size 64]

Every step clips, adds noise and applies AdamW, to a batch of exactly the given size. JAX Privacy runs our decoder.
Opacus runs the same architecture in PyTorch, whose loss is checked against ours. Both use their default noise
generators, which are not cryptographic.

With --chat it times the step of `finetune` beside Opacus with PEFT and transformers, on the same conversations from a
public folder of `prepare --chat`. Opacus gets them sorted by length, and each microbatch padded only to its longest.
"""

import argparse
import dataclasses
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax_privacy
import numpy as np
import opacus
import optax
import peft
import torch
import transformers
from torch import nn
from torch.nn import functional

from vaultgemma import config
from vaultgemma.data import example
from vaultgemma.data.example import Example
from vaultgemma.data.sequences import NO_SEQUENCE, Sequences
from vaultgemma.jobs import finetune_plan
from vaultgemma.model import decoder
from vaultgemma.model.settings import ModelConfig
from vaultgemma.privacy.gradient import Batch
from vaultgemma.privacy.secret import Secret
from vaultgemma.runtime import sharding
from vaultgemma.train import memory, origin, texts
from vaultgemma.train.optimizer import OptimizerConfig
from vaultgemma.train.settings import RunConfig
from vaultgemma.train.stand_ins import stand_in_mechanism
from vaultgemma.train.state import init_state
from vaultgemma.train.step import make_step

Step = Callable[[np.ndarray], None]  # Takes one whole step on these rows, or conversations by number, and waits for it.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def ours(model: ModelConfig, microbatch: int) -> Step:
    mesh, secret, draws = sharding.make_mesh(jax.devices()[:1]), Secret(), itertools.count()
    mechanism = stand_in_mechanism(64, 1.0)
    step, state = make_step(model, OptimizerConfig(), mechanism, mesh), init_state(model, OptimizerConfig(), mesh, 0)

    def take(rows: np.ndarray) -> None:
        nonlocal state
        tokens, draw = rows.reshape(-1, microbatch, rows.shape[1]), next(draws)
        batch = Batch(example.from_tokens(tokens), np.ones(tokens.shape[:2], bool))
        state = jax.block_until_ready(step(state, batch, secret.noise_key(draw), np.int32(draw))).state

    return take


def with_jax_privacy(model: ModelConfig, microbatch: int) -> Step:
    def loss(weights: Any, tokens: jax.Array) -> jax.Array:
        return decoder.unit_loss(model, weights, example.from_tokens(tokens))

    clipped = jax_privacy.clipped_grad(loss, l2_clip_norm=1.0, keep_batch_dim=False, microbatch_size=microbatch)
    noise = jax_privacy.noise_addition.gaussian_privatizer(stddev=1.0, prng_key=jax.random.key(0))
    optimizer = optax.chain(noise, optax.scale(1 / 64), optax.adamw(1e-3))
    weights = decoder.by_layer(model, decoder.init_weights(model, 0))
    state = weights, optimizer.init(weights)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, rows: np.ndarray) -> Any:
        updates, optimizer_state = optimizer.update(clipped(state[0], rows), state[1], state[0])
        return optax.apply_updates(state[0], updates), optimizer_state

    def take(rows: np.ndarray) -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, rows))

    return take


class TorchDecoder(nn.Module):
    """Our decoder with our weights, from layers for which Opacus has per-example gradients of its own."""

    def __init__(self, model: ModelConfig) -> None:
        super().__init__()
        self.model = model
        weights = {name: torch.tensor(np.asarray(array)) for name, array in decoder.init_weights(model, 0).items()}

        def layer(name: str, weight: torch.Tensor) -> nn.Module:
            is_norm = name.endswith("scale")
            module = nn.RMSNorm(len(weight), model.norm_epsilon) if is_norm else nn.Linear(*weight.shape, bias=False)
            module.weight.data = 1 + weight if is_norm else weight.T.contiguous()
            return module

        self.embedding = nn.Embedding.from_pretrained(weights.pop("embedding.table"), freeze=False)
        self.final_norm = layer("scale", weights.pop("final_norm.scale"))
        self.blocks = nn.ModuleList(
            nn.ModuleDict({name.split(".")[-2]: layer(name, weight[index]) for name, weight in weights.items()})
            for index in range(model.layers)
        )
        self.head = nn.Linear(model.width, model.vocab_size, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        model, half = self.model, self.model.head_size // 2
        angles = torch.arange(tokens.shape[1])[:, None] * model.rope_theta ** (-torch.arange(half) / half)
        cos, sin = angles.cos().to(DEVICE), angles.sin().to(DEVICE)

        def heads(x: torch.Tensor) -> torch.Tensor:
            return x.unflatten(2, (-1, model.head_size)).transpose(1, 2)

        def rotated(x: torch.Tensor) -> torch.Tensor:
            first, second = heads(x).chunk(2, -1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

        x = self.embedding(functional.pad(tokens[:, :-1], (1, 0), value=model.bos_id)) * model.width**0.5
        for block in self.blocks:
            normed = block.attention_norm(x)
            inputs = rotated(block.query(normed)), rotated(block.key(normed)), heads(block.value(normed))
            attended = functional.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
            x = x + block.output(attended.transpose(1, 2).flatten(2))
            normed = block.mlp_norm(x)
            x = x + block.down(functional.gelu(block.gate(normed), approximate="tanh") * block.up(normed))
        return self.head(self.final_norm(x))


def torch_loss(network: nn.Module, rows: np.ndarray) -> torch.Tensor:
    tokens = torch.tensor(rows, dtype=torch.long, device=DEVICE)
    return functional.cross_entropy(network(tokens).flatten(0, 1), tokens.flatten())


def with_opacus(model: ModelConfig, microbatch: int, mode: str = "hooks") -> Step:
    network = TorchDecoder(model).to(DEVICE)
    network, optimizer, *_ = opacus.PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.AdamW(network.parameters(), fused=True),
        data_loader=torch.utils.data.DataLoader(range(10**6), batch_size=64),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )

    def take(rows: np.ndarray) -> None:
        for start in range(0, len(rows), microbatch):
            optimizer.signal_skip_step(start + microbatch < len(rows))  # As Opacus's BatchMemoryManager does.
            torch_loss(network, rows[start : start + microbatch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return take


def ours_on_chats(name: str, data: Sequences, batch_size: int) -> Step:
    run, base = finetune_plan.recipe({"train.init_from": name}), origin.read(name)
    model = run.resolved(**texts.fixed_by(data) | base.config.inherited()).model
    mesh, secret, draws = sharding.make_mesh(jax.devices()[:1]), Secret(), itertools.count()
    mechanism = dataclasses.replace(stand_in_mechanism(batch_size, run.privacy.clip_norm), unit="document")
    step, state = make_step(model, run.optimizer, mechanism, mesh), init_state(model, run.optimizer, mesh, 0)
    state = state._replace(
        frozen=jax.device_put(base.weights, {key: old.sharding for key, old in state.frozen.items()})
    )
    size = memory.largest_microbatch("auto", data.sequence_length, mesh)

    def take(numbers: np.ndarray) -> None:
        nonlocal state
        indices, draw = np.full(sharding.batch_shape(mechanism.max_batch_size, size, mesh), NO_SEQUENCE), next(draws)
        indices.flat[: len(numbers)] = numbers
        batch = Batch(data.read(indices[..., None]), indices != NO_SEQUENCE)
        state = jax.block_until_ready(step(state, batch, secret.noise_key(draw), np.int32(draw))).state

    return take


class ChatLosses(nn.Module):
    """Each conversation's mean loss on the assistant's turns, through PEFT's adapters for the recipe of `finetune`."""

    def __init__(self, name: str, head: str) -> None:
        super().__init__()
        asked, self.head = finetune_plan.recipe({}).model, head
        adapters = peft.LoraConfig(r=asked.lora_rank, lora_alpha=asked.lora_alpha, target_modules="all-linear")
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
        self.network = peft.get_peft_model(base, adapters).train()

    def forward(self, tokens: torch.Tensor, is_scored: torch.Tensor) -> torch.Tensor:
        """Padding comes last, so a causal model needs no mask."""
        inputs, targets, is_scored = tokens[:, :-1], tokens[:, 1:], is_scored[:, 1:]
        if self.head == "whole head":
            logits = self.network(input_ids=inputs).logits.flatten(0, 1)
            losses = functional.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets) * is_scored
        else:  # Our own saving, written by hand for the peer. transformers has no setting for it.
            base = self.network.get_base_model()
            logits = base.lm_head(base.model(input_ids=inputs).last_hidden_state[is_scored])
            scored = functional.cross_entropy(logits, targets[is_scored], reduction="none")
            losses = torch.zeros(targets.shape, device=DEVICE).masked_scatter(is_scored, scored)
        return losses.sum(1) / is_scored.sum(1)


class Mean:
    """The criterion that ghost clipping asks for, which it switches to get each example's loss."""

    reduction = "mean"

    def __call__(self, losses: torch.Tensor) -> torch.Tensor:
        return losses.mean() if self.reduction == "mean" else losses


def as_tensors(rows: Example) -> tuple[torch.Tensor, torch.Tensor]:
    longest = (~rows.is_padding).sum(1).max()
    tokens, is_scored = (torch.tensor(part[:, :longest], device=DEVICE) for part in (rows.tokens, rows.loss_mask))
    return tokens.long(), is_scored


def opacus_on_chats(name: str, data: Sequences, microbatch: int, mode: str, head: str) -> Step:
    network = ChatLosses(name, head).to(DEVICE)
    network, optimizer, *rest = opacus.PrivacyEngine().make_private(
        module=network,
        optimizer=torch.optim.AdamW([weight for weight in network.parameters() if weight.requires_grad], fused=True),
        criterion=Mean(),
        data_loader=torch.utils.data.DataLoader(range(10**6), batch_size=64),
        noise_multiplier=1.0,
        max_grad_norm=0.1,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else Mean()

    def take(numbers: np.ndarray) -> None:
        numbers = numbers[np.argsort(lengths_of(data, numbers))]
        for start in range(0, len(numbers), microbatch):
            optimizer.signal_skip_step(start + microbatch < len(numbers))
            criterion(network(*as_tensors(data.read(numbers[start : start + microbatch])))).backward()
            optimizer.step()
            optimizer.zero_grad()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    return take


def lengths_of(data: Sequences, numbers: np.ndarray) -> np.ndarray:
    return (~data.read(numbers).is_padding).sum(1)


def seconds(step: Step, rows: np.ndarray) -> float:
    began = time.perf_counter()
    step(rows)
    return time.perf_counter() - began


def fastest(name: str, build: Callable[..., Step], options: Iterable[tuple], rows: np.ndarray) -> tuple[tuple, Step]:
    tried = []
    for option in options:
        try:
            step = build(*option)
            tried.append((min(seconds(step, rows) for _ in range(2)), option, step))
            print(f"  {name} {option}: {tried[-1][0]:.3g} s for {len(rows)} rows", flush=True)
            tried = [min(tried, key=lambda entry: entry[0])]  # Each holds a model.
        except Exception as error:  # Each mode of Opacus refuses a model in its own way.
            print(f"  {name} {option} refused: {str(error).strip().splitlines()[0][:120]}", flush=True)
    return tried[0][1:]


def compare(name: str, batch_size: int, rounds: int) -> None:
    run = config.load(RunConfig, name, ["model.dtype=float32"])
    model = run.model.resolved()
    rows = np.random.default_rng(0).integers(0, model.vocab_size, (batch_size, model.sequence_length), np.int32)
    first = example.from_tokens(rows[0])
    expected = jax.jit(decoder.unit_loss, static_argnums=0)(model, decoder.init_weights(model, 0), first)
    np.testing.assert_allclose(torch_loss(TorchDecoder(model).to(DEVICE), rows[:1]).item(), expected, rtol=1e-3)

    print(f"{name}: searching over microbatch sizes and modes")
    size = memory.largest_microbatch(run.train.microbatch_size, model.sequence_length, sharding.make_mesh())
    size = min(size, batch_size)
    few = rows[: max(2 * size, 4)]
    sizes = [(1 << power,) for power in range(len(few).bit_length())]
    contenders = {"vaultgemma": ((size,), ours(model, size))}
    contenders["JAX Privacy"] = fastest("JAX Privacy", functools.partial(with_jax_privacy, model), sizes, few)
    best, _ = fastest("Opacus", functools.partial(with_opacus, model), sizes, few)
    modes = [(*best, mode) for mode in ("hooks", "functorch", "ew", "ghost")]
    contenders["Opacus"] = fastest("Opacus", functools.partial(with_opacus, model), modes, few)

    for peer in ("vaultgemma", "JAX Privacy"):
        contenders[peer][1](rows)  # Compiles for the whole batch.
    race(name, contenders, rows, rows.size, rounds)


def compare_on_chats(name: str, folder: str, batch_size: int, rounds: int) -> None:
    data = Sequences(folder)
    numbers = np.random.default_rng(0).choice(len(data), batch_size, replace=False)
    lengths = lengths_of(data, numbers)
    check_same_loss(name, data.read(numbers[:1]))

    print(f"{name}: {batch_size} conversations of {lengths.mean():.0f} tokens; searching over microbatches and modes")
    few = numbers[np.argsort(lengths)][max(batch_size // 2 - 4, 0) :][:8]  # Neighbours in length, as in a whole batch.
    build = functools.partial(opacus_on_chats, name, data)
    (size, *_), _ = fastest("Opacus", build, [(size, "hooks", "whole head") for size in (2, 4, 8)], few)
    modes = [(size, mode, "whole head") for mode in ("hooks", "functorch", "ew", "ghost")]
    contenders = {"vaultgemma": ((), ours_on_chats(name, data, batch_size))}
    contenders["Opacus"] = fastest("Opacus", build, modes, few)
    by_hand = (*contenders["Opacus"][0][:2], "scored tokens only")
    contenders["Opacus with our head"] = by_hand, build(*by_hand)
    for peer in ("vaultgemma", "Opacus with our head"):
        contenders[peer][1](few[:size])  # Compiles, or warms up.
    race(name, contenders, numbers, lengths.sum(), rounds)


def check_same_loss(name: str, row: Example) -> None:
    base, (tokens, is_scored) = origin.read(name), as_tensors(row)
    cut = row.map(lambda part: part[:, : tokens.shape[1]])
    expected = jax.jit(decoder.unit_loss, static_argnums=0)(base.config, base.weights, cut)
    for head in ("whole head", "scored tokens only"):
        np.testing.assert_allclose(ChatLosses(name, head).to(DEVICE)(tokens, is_scored).item(), expected, rtol=1e-3)


def race(name: str, contenders: dict[str, tuple[tuple, Step]], rows: np.ndarray, tokens: int, rounds: int) -> None:
    """The first contender is ours."""
    times = np.array([[seconds(step, rows) for _, step in contenders.values()] for _ in range(rounds)])
    for (peer, (option, _)), taken in zip(contenders.items(), times.T, strict=True):
        lead = taken / times[:, 0]
        print(
            f"{name}: {peer} {option}: {tokens / statistics.median(taken):,.0f} tokens/s; ours is "
            f"{statistics.median(lead):.2f}× that ({lead.min():.2f} to {lead.max():.2f})",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*", default=["short", "long"])
    parser.add_argument("--batch-size", type=int, default=64, help="a power of two")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chat", metavar="PREPARED", help="conversations, to time in place of the configs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="that --chat was prepared for")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.chat:
        compare_on_chats(arguments.model, arguments.chat, arguments.batch_size, arguments.rounds)
    for each in () if arguments.chat else arguments.configs:
        compare(each, arguments.batch_size, arguments.rounds)
