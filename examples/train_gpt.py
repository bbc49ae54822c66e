"""Trains a small GPT on the bytes of a text file, and plots its validation loss.

python examples/train_gpt.py                 # on the documentation that ships inside Python
python examples/train_gpt.py book.txt --optimizer lion
torchrun --nproc-per-node 2 examples/train_gpt.py    # with FSDP2; run it again to resume
"""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from tqdm import trange

from lionk_cuda import Lion, LionK, Muon

VOCABULARY, CONTEXT, WIDTH, HEADS, LAYERS = 256, 64, 96, 4, 3
BATCH, STEPS, EVALUATIONS, VALIDATION_WINDOWS = 32, 500, 10, 256
WEIGHT_DECAY, BETAS = 0.1, (0.9, 0.95)
LEARNING_RATES = {"muon": 1e-2, "lion": 1.5e-3, "nesterov": 1.0, "adamw": 5e-3, "torch-muon": 1e-2}
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # torchrun's

Curve = dict[int, float]  # step -> validation loss


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.mix = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, k, v = (
            layer(normed).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each byte of the windows from those before it."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long()
        x = self.blocks(self.tokens(inputs) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def read_text(path: Path | None) -> tuple[Tensor, Tensor]:
    """Every window of the first nine tenths for training, and some of the rest for validation."""
    text = "\n".join(topics.values()).encode() if path is None else path.read_bytes()
    if len(text) < (needed := 10 * (CONTEXT + 1)):
        found = f"has only {len(text)} bytes" if text else "is empty"
        raise ValueError(f"{path} {found}: training needs at least {needed} bytes of text")
    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    held_out = len(tokens) // 10
    stride = max(CONTEXT, math.ceil(held_out / VALIDATION_WINDOWS))
    return (
        tokens[:-held_out].unfold(0, CONTEXT + 1, 1),
        tokens[-held_out:].unfold(0, CONTEXT + 1, stride),
    )


def make_optimizers(
    model: GPT, name: str, lr: float, schedule: str | None = None
) -> list[torch.optim.Optimizer]:
    if name == "muon":
        return [Muon.for_model(model, lr, WEIGHT_DECAY, schedule=schedule or "jordan")]

    hidden = [p for p in model.blocks.parameters() if p.ndim == 2]
    ends = [model.tokens.weight, model.positions.weight, model.head.weight]
    groups: list[dict[str, Any]] = [
        {"params": ends if name == "torch-muon" else hidden + ends},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if name == "lion":
        return [Lion(groups, lr, weight_decay=5 * WEIGHT_DECAY)]
    if name == "nesterov":
        return [LionK(groups, lr, momentum=0.9, direction="identity")]
    adamw = torch.optim.AdamW(groups, lr, BETAS, weight_decay=WEIGHT_DECAY)
    if name == "adamw":
        return [adamw]
    return [torch.optim.Muon(hidden, lr, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"), adamw]


def shard(model: GPT, device: str) -> None:
    mesh = init_device_mesh(torch.device(device).type, (RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)


def snapshot(
    model: GPT, optimizers: Sequence[torch.optim.Optimizer], curve: Curve
) -> dict[str, Any]:
    weights, state = get_state_dict(model, optimizers)
    return {"model": weights, "optimizers": state, "curve": list(curve.items())}


def resume(model: GPT, optimizers: Sequence[torch.optim.Optimizer], checkpoints: Path) -> Curve:
    """Loads the last complete checkpoint, if there is one: .metadata is written last."""
    if not (complete := sorted(checkpoints.glob("step-*/.metadata"))):
        return {}
    dcp.load(saved := snapshot(model, optimizers, {}), checkpoint_id=complete[-1].parent)
    set_state_dict(
        model, optimizers, model_state_dict=saved["model"], optim_state_dict=saved["optimizers"]
    )
    say(f"Resumed from {complete[-1].parent}")
    return dict(saved["curve"])


def say(line: str) -> None:
    if RANK == 0:
        print(line)


def train(
    model: GPT,
    optimizers: Sequence[torch.optim.Optimizer],
    text: tuple[Tensor, Tensor],
    steps: int,
    seed: int,
    checkpoints: Path | None = None,
) -> Curve:
    training, validation = text
    device = model.head.weight.device
    sampler = torch.Generator().manual_seed(seed)
    batches = torch.randint(len(training), (steps, BATCH), generator=sampler)[:, RANK::RANKS]

    def warm_up_then_decay(step: int) -> float:
        return min(1.0, (step + 1) / (0.05 * steps), (steps - step) / (0.6 * steps))

    schedulers = [torch.optim.lr_scheduler.LambdaLR(o, warm_up_then_decay) for o in optimizers]
    curve = resume(model, optimizers, checkpoints) if checkpoints else {}
    done = max(curve, default=0)
    for scheduler in schedulers:
        scheduler.last_epoch = done
    progress = trange(done + 1, steps + 1, unit="step", disable=RANK > 0)
    for step in progress:
        windows = training[batches[step - 1]]
        model(windows.to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            with torch.no_grad():
                curve[step] = model(validation.to(device)).item()
            progress.set_postfix(validation=f"{curve[step]:.3f}")
            if checkpoints:
                folder = checkpoints / f"step-{step:09}"
                dcp.save(snapshot(model, optimizers, curve), checkpoint_id=folder)
    return curve


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (label, curve), style in zip(curves.items(), ("o-", "x--", "s-.", "^:"), strict=False):
        axes.plot(list(curve), list(curve.values()), style, markersize=5, label=label)
    axes.set(xlabel="step", ylabel="validation loss (nats per byte)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("text", nargs="?", type=Path, help="a text file in any encoding")
    add(
        "--optimizer",
        choices=LEARNING_RATES,
        default="muon",
        help="adamw is torch's, and torch-muon is torch.optim.Muon with it (default: muon)",
    )
    add("--schedule", help="muon's Newton-Schulz schedule, such as polar_express (default: jordan)")
    add("--lr", type=float, help="the peak learning rate (default: one that suits the optimizer)")
    add("--steps", type=int, default=STEPS, help="(default: %(default)s)")
    add("--seed", type=int, default=0, help="for the weights and the batches (default: 0)")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--plot", type=Path, default=Path("loss.png"), help="(default: %(default)s)")
    add(
        "--checkpoints",
        type=Path,
        default=Path("checkpoints") if RANKS > 1 else None,
        help="a folder to save in and resume from (default: none, or checkpoints under torchrun)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    if RANKS > BATCH:
        parser.error(f"a batch of {BATCH} cannot be shared by {RANKS} ranks")
    if args.schedule and args.optimizer != "muon":
        parser.error("--schedule applies to --optimizer muon only")
    if args.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not args.plot.parent.is_dir():
        parser.error(f"--plot must be a .png, .svg or .pdf in a folder that exists: {args.plot}")
    lr = LEARNING_RATES[args.optimizer] if args.lr is None else args.lr

    torch.manual_seed(args.seed)
    model = GPT()
    if RANKS > 1:
        shard(model, args.device)
    else:
        model.to(args.device)
    try:
        text = read_text(args.text)
        optimizers = make_optimizers(model, args.optimizer, lr, args.schedule)
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    except ValueError as error:
        parser.error(str(error))

    size = sum(p.numel() for p in model.parameters())
    place = args.device if RANKS == 1 else f"{RANKS} {args.device} ranks"
    say(f"Training {size:,} parameters on {place} with {args.optimizer}, lr {lr:g}")
    # A run resumes only from a run with the same settings.
    settings = args.text and args.text.name, args.optimizer, args.schedule, f"lr{lr:g}"
    run = "-".join(filter(None, (*settings, f"steps{args.steps}", f"seed{args.seed}")))
    checkpoints = args.checkpoints and args.checkpoints / run
    curve = train(model, optimizers, text, args.steps, args.seed, checkpoints)
    if RANK == 0:
        plot({f"{args.optimizer}, lr {lr:g}": curve}, args.plot)
    say(f"Validation loss {curve[args.steps]:.3f} nats per byte, plotted in {args.plot}")
    if RANKS > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
