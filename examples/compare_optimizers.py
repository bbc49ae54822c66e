"""Tunes the learning rate of three optimizers on train_gpt.py, and plots the best run of each."""

import argparse
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import train_gpt
from train_gpt import Curve

LABELS = {"adamw": "AdamW", "muon": "Muon.for_model", "torch-muon": "torch.optim.Muon + AdamW"}


def tune(final_loss: Callable[[float], float], lr: float) -> float:
    """Moves by factors of 2 to an lr that is no worse than half and twice of it."""
    losses: dict[float, float] = {}
    while True:
        around = (lr, lr / 2, lr * 2)
        for rate in around:
            if rate not in losses:
                loss = final_loss(rate)
                losses[rate] = math.inf if math.isnan(loss) else loss
        best = min(around, key=losses.__getitem__)
        if best == lr:
            return lr
        lr = best


def tuned_run(name: str, start: float, steps: int, seed: int) -> tuple[float, Curve]:
    text = train_gpt.read_text(None)
    curves: dict[float, Curve] = {}

    def final_loss(lr: float) -> float:
        torch.manual_seed(seed)
        model = train_gpt.GPT().to("cuda" if torch.cuda.is_available() else "cpu")
        optimizers = train_gpt.make_optimizers(model, name, lr)
        curves[lr] = train_gpt.train(model, optimizers, text, steps, seed)
        print(f"{name}, lr {lr:g}: {curves[lr][steps]:.3f}", flush=True)
        return curves[lr][steps]

    best = tune(final_loss, start)
    return best, curves[best]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=train_gpt.STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("loss.png"))
    args = parser.parse_args(argv)

    # All three have updates of AdamW's size, so each search starts where the last one ended.
    lr, curves = train_gpt.LEARNING_RATES["adamw"], {}
    for name, label in LABELS.items():
        lr, curve = tuned_run(name, lr, args.steps, args.seed)
        curves[f"{label}, lr {lr:g}: {curve[args.steps]:.3f}"] = curve
    train_gpt.plot(curves, args.plot)


if __name__ == "__main__":
    main()
