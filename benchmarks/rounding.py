"""What rounded checkpoints cost in the remote, and how training goes on from them.

    python benchmarks/rounding.py SERIES_DIR [--plot SVG]

SERIES_DIR has `mixed` and `finetune-mixed` from make_series.py. Each is written through a mount, and rounded
by `prune`: first the moments, and then the masters too. That leaves the two newest checkpoints exact, so the
rounded ones' own cost is measured in a copy of the remote from which those two are removed.

Training then resumes from the newest rounded checkpoint, in mixed precision, beside an exact resume with the
same batches and an exact resume with other batches. The loss is taken on fixed batches of the training text.
It exits 1 if `mixed` misses a bound.
"""

import json
import shutil
import sys
from pathlib import Path

import make_series
import rig
import torch
from series import checkpoints

RULES = {"Moments rounded": [], "Masters too": ["--round-masters"]}
BOUNDS = {("mixed", "Moments rounded"): 0.35, ("mixed", "Masters too"): 0.20}
EXACT, REORDERED = "Exact", "Exact, other batches"
COLOURS = {EXACT: "#000000", "Moments rounded": "#0b62d6", "Masters too": "#e08a1e", REORDERED: "#7d8590"}
POINTS = 8
TEST_BATCHES = 8
GC = ("gc", "--grace", 0, "--max-unused", 0)

Curve = dict[int, float]


def round_series(series: Path, scratch: Path) -> tuple[dict[str, list[float]], dict[str, Path]]:
    """Return each rule's row of sizes, and the newest checkpoint that it rounded."""
    saves, remote, raw = checkpoints(series), scratch / "remote", rig.size_of(series)
    with rig.mounted(scratch, remote) as node:
        for save in saves:
            (node / "run" / save.name).mkdir(parents=True)
            for file in sorted(save.iterdir()):
                shutil.copyfile(file, node / "run" / save.name / file.name)
            node.sync()
    sizes = {EXACT: [rig.size_of(remote) / raw] * 2}
    resumable = {EXACT: saves[-3], REORDERED: saves[-3]}
    for name, flags in RULES.items():
        before, prune = rig.size_of(remote), ["prune", "--round-optimizer-after", 0, *flags]
        promised = json.loads(on(remote, *prune, "--dry-run", "--json"))["freed_bytes"]
        on(remote, *prune)
        on(remote, *GC)
        on(remote, "restore", f"run/{saves[-3].name}", resumable.setdefault(name, scratch / name))
        alone = size_alone(remote, saves[:-2], scratch) / sum(map(rig.size_of, saves[:-2]))
        sizes[name] = [alone, rig.size_of(remote) / raw, promised / (before - rig.size_of(remote))]
    return sizes, resumable


def on(remote: Path, *arguments: object) -> str:
    return str(rig.mounts.ckptfs(*arguments, "--remote", remote, timeout=3600).stdout)


def size_alone(remote: Path, saves: list[Path], scratch: Path) -> int:
    """Return the size that a remote has with only these checkpoints."""
    copy = shutil.copytree(remote, scratch / "copy")
    with rig.mounted(scratch, copy) as node:
        (node / "kept").mkdir()
        for save in saves:
            (node / "run" / save.name).rename(node / "kept" / save.name)
        shutil.rmtree(node / "run")
    on(copy, *GC)
    size = rig.size_of(copy)
    shutil.rmtree(copy)
    return size


def resume(model: torch.nn.Module, checkpoint: Path, steps: int, seed: int) -> Curve:
    """Train on from a checkpoint. The model computes with its masters rounded to bf16."""
    saved, curve = torch.load(checkpoint / "optimizer.pt"), Curve()
    masters = list(saved.pop("master_weights").values())
    optimizer = torch.optim.AdamW(masters)
    optimizer.load_state_dict(saved)
    torch.manual_seed(seed)
    for step in range(steps + 1):
        for live, master in zip(model.parameters(), masters, strict=True):
            live.data, live.grad = master.bfloat16().float(), None
        if step % max(1, steps // POINTS) == 0:
            with torch.no_grad(), torch.random.fork_rng([]):
                torch.manual_seed(0)
                curve[step] = sum(model.eval()().item() for _ in range(TEST_BATCHES)) / TEST_BATCHES
        model.train()().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for live, master in zip(model.parameters(), masters, strict=True):
            master.grad = live.grad
        optimizer.step()
    return curve


def model_of(series: str) -> torch.nn.Module:
    if series == "mixed":
        return make_series.ByteTransformer(make_series.read_corpus(), width=256, layers=5)
    return make_series.MaskedEncoder(make_series.read_corpus(), trim_embeddings=True)


def plot(results: dict[str, dict[str, Curve]], path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ckptfs"}
    figure, rows = plt.subplots(2, len(results), figsize=(8, 5), layout="constrained", squeeze=False)
    for (title, curves), losses, gaps in zip(results.items(), *rows, strict=True):
        for name, colour in COLOURS.items():
            curve, is_exact = curves[name], name == EXACT
            losses.plot(
                *zip(*curve.items(), strict=True), color=colour, label=name, lw=3.5 if is_exact else 1.2
            )
            apart = {step: abs(loss - curves[EXACT][step]) for step, loss in curve.items() if step}
            if not is_exact:
                gaps.semilogy(*zip(*apart.items(), strict=True), color=colour, marker=".")
        losses.set(title=title, ylabel="Loss")
        gaps.set(xlabel="Steps after resuming", ylabel="Distance from the exact loss", xlim=losses.get_xlim())
    figure.legend(*rows[0][0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = rig.parser(__doc__)
    parser.add_argument("series_dir", type=Path)
    parser.add_argument("--only", nargs="+", choices=(both := ["mixed", "finetune-mixed"]), default=both)
    parser.add_argument("--steps", type=int, default=200, help="how far to train on; 0 measures only sizes")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="draw the curves")
    args = parser.parse_args()
    torch.set_num_threads(1)
    results, missed = {}, []
    for series in args.only:
        if len(checkpoints(args.series_dir / series)) < 3:
            parser.error(f"{args.series_dir / series} needs three checkpoints; make_series.py writes them")
        with rig.scratch(args.scratch) as scratch:
            sizes, resumable = round_series(args.series_dir.resolve() / series, scratch)
            header = ["", "The rounded ones", "The whole run", "Promised over freed"]
            rows = ([name, *(f"{size:.3f}" for size in row)] for name, row in sizes.items())
            rig.print_table(f"{series}: stored bytes over raw bytes", header, rows)
            missed += [
                f"{series}, {name}" for name in RULES if sizes[name][0] > BOUNDS.get((series, name), 1)
            ]
            if not args.steps:
                continue
            model = model_of(series)
            curves = {n: resume(model, resumable[n], args.steps, 1 + (n == REORDERED)) for n in COLOURS}
        title = f"{series}, {sum(each.numel() for each in model.parameters()) / 1e6:.1f}M parameters"
        results[title], others = curves, list(COLOURS)[1:]
        losses = (
            [step, f"{loss:.5f}", *(f"{curves[name][step] - loss:+.5f}" for name in others)]
            for step, loss in curves[EXACT].items()
        )
        rig.print_table(
            f"{title}: the exact loss, and the others' less that", ["Step", EXACT, *others], losses
        )
    if args.plot and results:
        plot(results, args.plot)
    if missed:
        sys.exit(f"These missed their bound: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
