"""Writes the saved results into the docs' tables and charts: `python -m benchmarks.tables`."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
PLAIN_TABLES = (
    *("loop", "paths", "step", "optimizers", "norm", "muon", "muon_bfloat16", "soap", "rules"),
    *("functional", "ranks", "overlap", "slow_link", "streaming", "backward"),
    *("agreement_optimizers", "muon_bfloat16_avx512"),
)


def record(name):
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}-cpu.json").read_text())


def _cell(value):
    if isinstance(value, float):
        return (
            f"{value:,.0f}"
            if value >= 100
            else f"{value:.1e}"
            if 0 < value < 0.01
            else f"{value:.3g}"
        )
    return f"{value:,}" if isinstance(value, int) else value


def table(rows):
    keys = list(dict.fromkeys(key for row in rows for key in row))
    lines = [
        ["", *keys[1:]],
        ["---"] * len(keys),
        *([_cell(row.get(k, "")) for k in keys] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _placed(name, text):
    """A table, with its CPU if that is not the one which the benchmarks' page names."""
    own, usual = (record(x)["hardware"].partition(",")[0] for x in (name, "step"))
    return text if own == usual else f"{text}\n\nMeasured on another CPU: {own}."


def _listed(rows):
    """Rows that share no columns."""

    def result(row):
        numbers = {key: round(value, 2) for key, value in row.items() if key != "row"}
        return ", ".join(f"{_cell(value)} ({key})" for key, value in numbers.items())

    return table([{"row": row["row"], "result": result(row)} for row in rows])


def _storage():
    """Bytes and speed, with the losses as changes from float32's."""
    (wide, *losses), costs = record("losses")["rows"], record("storage")["rows"]
    costs = {row["row"]: {"bytes": row["bytes"], "speed": row["speed"]} for row in costs}
    rows = [
        {"row": row["row"], **costs.get(row["row"], {"bytes": "", "speed": ""})}
        | {f"{key} loss": f"{row[key] / wide[key] - 1:+.2%}" for key in ("demo", "distilgpt2")}
        for row in losses
    ]
    return [
        *rows,
        {"row": wide["row"], "demo loss": wide["demo"], "distilgpt2 loss": wide["distilgpt2"]},
    ]


def figures():
    step, costs = record("step"), record("costs")["rows"]
    small = record("small")["rows"]
    ratio = {
        row["row"]: row.get("speed-up") for row in step["rows"] + record("norm")["rows"] + small
    }
    loops = {
        f"The whole loop on {row['row']}: `grad_step`, and `gx.Optimizer`": (
            f"{row['grad_step, module=']:.2f}x and {row['optimizer.backward']:.2f}x as fast"
        )
        for row in record("loop")["rows"]
    }
    headline = {
        "The step alone: GradScaler + clip + fused AdamW": "GradScaler + clip + fused AdamW",
        "The same, on 1,000 small leaves": "the same, 1,000 small leaves",
        "The same, on an MLP of 6 leaves": "an MLP of 6 leaves",
        "optax under `jit`": "optax under jit, donated",
        "torchopt, against the pure step": "torchopt, against the pure step",
        "`get_total_norm`, against `global_norm`": "GPT-2, float32",
    }
    agreement = [
        {"row": row["row"]}
        | {
            f"{model}, float{bits}": " / ".join(
                f"{row[f'{model} {bits} {what}']:.0e}" for what in ("norm", "params")
            )
            for model in ("dense", "experts")
            for bits in (32, 64)
            if f"{model} {bits} norm" in row
        }
        | {"through grad_step": "the same" if row["through grad_step"] else "to rounding"}
        for row in record("agreement")["rows"]
    ]
    race = [{k: v for k, v in row.items() if k != "curve"} for row in record("race")["rows"]]
    simulated = record("simulated")["rows"]
    keys = list(dict.fromkeys(key for row in simulated for key in row))[1:]
    versions = ", ".join(f"{name} {version}" for name, version in step["versions"].items())
    return {
        "headline": f"On a CPU ({step['hardware']}). Only the first three rows include forward and "
        "backward, against stock torch's loop. The others have GPT-2's shapes unless stated.\n\n"
        + table(
            [{"row": name, "gradtx is": text} for name, text in loops.items()]
            + [
                {"row": name, "gradtx is": f"{ratio[key]:.1f}x as fast"}
                for name, key in headline.items()
            ]
        ),
        "machine": f"Hardware: {step['hardware']}. Versions: {versions}.",
        "agreement": table(agreement),
        "simulated": table(
            [{"row": key} | {x["row"]: x.get(key, "") for x in simulated} for key in keys]
        ),
        "small": table([row for row in small if "speed-up" in row]),
        "operations": table([row for row in small if "speed-up" not in row]),
        "race": _placed("race", table(race)),
        "costs": _listed(costs),
        "storage": table(_storage()),
        **{name: _placed(name, table(record(name)["rows"])) for name in PLAIN_TABLES},
    }


def pages():
    """What each generated or partly generated page should hold."""
    tables, result = figures(), {}
    for path in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        result[path] = re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}\n<!-- end -->",
            path.read_text(),
            flags=re.DOTALL,
        )
    return result


def step_chart():
    rows = [
        row
        for row in record("step")["rows"]
        if not re.search("against (AdamW|eager|contiguous)", row["row"])
    ]
    figure, axes = plt.subplots(figsize=(8, 3.4), layout="constrained")
    colours = ["tab:blue" if row["speed-up"] > 1.05 else "grey" for row in rows]
    bars = axes.barh([row["row"] for row in rows], [row["speed-up"] for row in rows], color=colours)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("the peer's time over gradtx's")
    return figure


def race_chart():
    rows = record("race")["rows"]
    figure, pair = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for column, (axes, label) in enumerate(zip(pair, ("steps", "seconds"), strict=True)):
        for row in rows:
            axes.plot(
                *zip(*((x[column], x[2]) for x in row["curve"]), strict=True), label=row["row"]
            )
        axes.axhline(target := rows[0]["final loss"], color="grey", linestyle="--", linewidth=0.8)
        axes.set(xlabel=label, ylim=(target - 0.3, target + 0.7))
    pair[0].set_ylabel("held-out loss")
    pair[1].legend()
    return figure


def save_chart(figure, name):
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    with plt.rc_context({"svg.hashsalt": "gradtx", "svg.fonttype": "none"}):
        figure.savefig(ROOT / "docs" / name, metadata={"Date": None})


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
    save_chart(step_chart(), "step.svg")
    save_chart(race_chart(), "race.svg")
