"""Draw docs/speed.svg from the first table of docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
PANELS = {"pp512": "Reading a prompt (pp512)", "tg64": "Decoding (tg64)"}


def first_table() -> list[dict[str, str]]:
    lines = re.findall(r"(?m)(?:^\|.*\n)+", (DOCS / "performance.md").read_text("utf-8"))[0].splitlines()
    names, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(names, row, strict=True)) for row in rows]


def main() -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    figure, axes = plt.subplots(1, len(PANELS), figsize=(9, 4.5), sharey=True, layout="constrained")
    table = first_table()
    for panel, (case, title) in zip(axes, PANELS.items(), strict=True):
        ratios = {row["File"]: float(row["Ratio"]) for row in table if row["Case"] == case}
        bars = panel.barh(list(ratios), list(ratios.values()), color="#3274a1", label="ours")
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="#e1812c", label="llama.cpp")
        panel.set(title=title, xlabel="tokens a second, as a multiple of llama.cpp's", xmargin=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


if __name__ == "__main__":
    main()
