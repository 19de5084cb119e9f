"""Draw the core suite's speed-ups, and tabulate its headline cases."""

import matplotlib.pyplot as plt

from .harness import fastest_peer, microseconds, speed_up, table_line

HEADLINE = [
    "float64 (32, 10)",
    "float32 (200000, 10)",
    "float64 (4096, 128)",
    "float32 (8192, 1000)",
    "float32 (1, 128256)",
    "float32 (512, 50257)",
    "float32 (8, 21, 256, 256) axis 1",
]


def by_function(results):
    functions = {}
    for result in results:
        functions.setdefault(result["function"], {})[result["label"]] = result["times"]
    return functions


def draw(results, path):
    functions = by_function(results)
    figure, panels = plt.subplots(
        1, len(functions), figsize=(14, 4), sharex=True, sharey=True, layout="constrained"
    )
    for panel, (function, cases) in zip(panels, functions.items(), strict=True):
        for dtype, marker in (("float32", "o"), ("float64", "x")):
            own = [label for label in cases if label.startswith(dtype)]
            shapes = [label.removeprefix(f"{dtype} ") for label in own]
            panel.plot([speed_up(cases[label]) for label in own], shapes, marker, label=dtype)
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=function, xscale="log")
        panel.set_xticks([1, 2, 4, 8, 16], ["1x", "2x", "4x", "8x", "16x"])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    figure.supxlabel("Speed-up over the fastest peer of each case; left of the line is a loss")
    figure.savefig(path, dpi=110)


def headline(results):
    functions = by_function(results)
    del functions["log_softmax"]  # much the same as softmax
    lines = [table_line("Logits", *functions), table_line("---", *["---:"] * len(functions))]
    for label in HEADLINE:
        cells = [
            f"{microseconds(times['xentops'])} µs, **{speed_up(times):.1f}x** {fastest_peer(times)}"
            for times in (cases[label] for cases in functions.values())
        ]
        lines.append(table_line(label, *cells))
    return "\n".join(lines)
