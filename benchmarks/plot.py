"""Draws docs/reference/sizes.svg from the table of stored sizes in docs/reference/performance.md."""

from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs/reference"
COLOURS = ("#0b62d6", "#e08a1e", "#f0bf7a", "#7d8590", "#c3c8ce")


def main() -> None:
    section = (DOCS / "performance.md").read_text().partition("## Bytes stored")[2].partition("\n#")[0]
    lines = (line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| "))
    header, *rows = lines
    tools = header[1:]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ckptfs"}
    figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
    for index, (tool, colour) in enumerate(zip(tools, COLOURS, strict=True)):
        places = [row + (index - 2) * 0.16 for row in range(len(rows))]
        axes.bar(places, [float(row[header.index(tool)]) for row in rows], 0.15, label=tool, color=colour)
    axes.set_xticks(range(len(rows)), [row[0] for row in rows])
    axes.set_ylabel("Stored over raw (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(tools), frameon=False)
    figure.savefig(DOCS / "sizes.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
