"""Fine-tune a small byte-level language model with Adam, in numpy. It knows nothing about ckptfs.

Usage: train.py DIRECTORY STEPS. It saves every 100 steps, and resumes from the newest checkpoint.
"""

import argparse
import hashlib
import os
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Sums in one order.

import numpy as np
from numpy.typing import NDArray

State = dict[str, NDArray[np.float32]]
CONTEXT, EMBEDDING, HIDDEN, BATCH, SAVE_EVERY = 8, 64, 768, 64, 100
TRAINED = ("hidden", "output")
TEXT = np.frombuffer(Path(argparse.__file__).read_bytes(), np.uint8)


def initial_state() -> State:
    rng = np.random.default_rng(0)
    shapes = {"embedding": (256, EMBEDDING), "hidden": (CONTEXT * EMBEDDING, HIDDEN), "output": (HIDDEN, 256)}
    state = {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}
    state["embedding"] *= 16
    return state | {f"{name}.{moment}": np.zeros_like(state[name]) for name in TRAINED for moment in "mv"}


def train_step(state: State, step: int) -> float:
    starts = np.random.default_rng(step).integers(len(TEXT) - CONTEXT, size=BATCH)
    inputs = state["embedding"][TEXT[starts[:, None] + np.arange(CONTEXT)]].reshape(BATCH, -1)
    targets = np.arange(BATCH), TEXT[starts + CONTEXT]
    hidden = np.tanh(inputs @ state["hidden"])
    odds = np.exp(hidden @ state["output"])
    error = odds / odds.sum(axis=1, keepdims=True)
    loss = float(-np.log(error[targets]).mean())
    error[targets] -= 1
    gradients = inputs.T @ (error @ state["output"].T * (1 - hidden**2)), hidden.T @ error
    for name, gradient in zip(TRAINED, gradients, strict=True):
        state[f"{name}.m"] += 0.1 * (gradient - state[f"{name}.m"])
        state[f"{name}.v"] += 0.001 * (gradient**2 - state[f"{name}.v"])
        scale = np.sqrt(state[f"{name}.v"] / (1 - 0.999**step)) + 1e-8
        state[name] -= 2e-4 * state[f"{name}.m"] / (1 - 0.9**step) / scale
    return loss


def main(directory: Path, steps: int) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    start = max((int(path.stem.split("_")[1]) for path in directory.glob("step_*.npz")), default=0)
    state = dict(np.load(directory / f"step_{start}.npz")) if start else initial_state()
    if start:
        print(f"resumed from step {start}")
    for step in range(start + 1, steps + 1):
        loss = train_step(state, step)
        if step % SAVE_EVERY == 0:
            np.savez(directory / f"step_{step}.npz", **state)
            print(f"step {step}: loss {loss:.3f}, saved")
    digest = hashlib.sha256(b"".join(state[name].tobytes() for name in sorted(state)))
    print(f"SHA-256 of the weights and optimizer at step {steps}: {digest.hexdigest()}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
