"""Small checkpoints with Adam's state, written by torch itself, and what rounding should make of them."""

import io

import safetensors.torch
import torch

SHAPES = {"embed": (300, 128), "up": (128, 160), "bias": (160,)}


def dumps(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def loads(data):
    return torch.load(io.BytesIO(data))


def rounded(tensor, bits=3):
    """Round by arithmetic, as a check on the product's work with bits."""
    mantissa, exponent = torch.frexp(tensor.double())
    return torch.ldexp((mantissa * 2 ** (bits + 1)).round(), exponent - bits - 1).to(tensor.dtype)


class Training:
    """The second moments drift by `pace` at each save. A low one makes them deltas."""

    def __init__(self, seed=0, pace=1.0):
        self._random, self._pace = torch.Generator().manual_seed(seed), pace
        self.masters = {name: 0.02 * self._noise(shape) for name, shape in SHAPES.items()}
        self.squares = {name: (1e-3 * self._noise(shape)) ** 2 for name, shape in SHAPES.items()}

    def _noise(self, shape):
        return torch.randn(shape, generator=self._random)

    def step(self):
        """Return the bf16 model, and the optimizer's state with the masters."""
        state = {}
        for index, (name, shape) in enumerate(SHAPES.items()):
            self.masters[name] = self.masters[name] + 0.01 * self._noise(shape)
            self.squares[name] = self.squares[name] * (self._pace * self._noise(shape)).exp()
            moments = {"exp_avg": 1e-3 * self._noise(shape), "exp_avg_sq": self.squares[name]}
            state[index] = {"step": torch.tensor(1001.0), **moments}
        model = {name: master.bfloat16() for name, master in self.masters.items()}
        return model, {"state": state, "param_groups": [{"lr": 1e-3}], "master_weights": dict(self.masters)}

    def files(self):
        model, optimizer = self.step()
        return {"model.safetensors": safetensors.torch.save(model), "optimizer.pt": dumps(optimizer)}


def require_rounded(files, exact, bits=3, *, masters=False):
    """Require that a checkpoint of `Training.files` differs from the exact one just as it should."""
    assert files | {"optimizer.pt": None} == exact | {"optimizer.pt": None}
    wanted = loads(exact["optimizer.pt"])
    for entry in wanted["state"].values():
        entry |= {name: rounded(entry[name], bits) for name in ("exp_avg", "exp_avg_sq")}
    if masters:
        wanted["master_weights"] = {
            n: each.bfloat16().float() for n, each in wanted["master_weights"].items()
        }
    torch.testing.assert_close(loads(files["optimizer.pt"]), wanted, rtol=0, atol=0)
