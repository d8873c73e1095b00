"""Writes the API reference from the docstrings, and the figures from the benchmarks' results."""

import inspect
import json
import re
from pathlib import Path

import gradtx as gx

ROOT = Path(__file__).parent.parent
# By title, the starts of its modules' names. The longest that fits holds.
SECTIONS = {
    "The protocol": "core transformation",
    "Modules, autograd and torch.optim": "bridge",
    "Between backward and the optimizer": "transforms.loss_scale transforms.finite "
    "transforms.spikes transforms.accumulate transforms.reduce",
    "Clipping and normalizing": "transforms.clipping transforms.normalizing transforms.per_example",
    "Weights and storage": "transforms.weights transforms.storage",
    "Other transforms": "transforms",
    "Optimizers": "optimizers",
    "Wrappers": "wrappers transforms.masking",
    "Schedules": "schedules",
    "contrib": "contrib",
    "Trees": "tree",
    "Reporting": "reporting",
    "Checkpoints": "checkpoint",
}
PLAIN_TABLES = (
    *("loop", "paths", "step", "optimizers", "norm", "muon", "functional", "ranks"),
    *("overlap", "slow_link", "streaming", "backward"),
)


def documented():
    """The public functions and classes, each once, by the name that follows `gx.`."""
    found = {}
    for prefix, part in (("", gx), ("contrib.", gx.contrib), ("tree.", gx.tree)):
        for name in part.__all__:
            thing = getattr(part, name)
            if getattr(thing, "__module__", "").startswith("gradtx") and name == thing.__name__:
                found.setdefault(thing, prefix + name)
    return {name: thing for thing, name in found.items()}


def _section(thing):
    module = thing.__module__.removeprefix("gradtx.") + "."
    starts = ((start, title) for title, starts in SECTIONS.items() for start in starts.split())
    return max((len(start), title) for start, title in starts if module.startswith(start + "."))[1]


def _entry(name, thing, level):
    text = [f"{'#' * level} {name}"]
    if thing not in (gx.State, gx.Report):  # Users do not construct these.
        arguments = inspect.signature(thing).parameters.values()
        bare = [a.replace(annotation=a.empty) for a in arguments if a.name != "self"]
        function = r"<(?:function|built-in method) (\w+) [^>]*>"
        call = re.sub(function, r"\1", str(inspect.Signature(bare)))
        text.append(f"`{name}{call}`")
    for paragraph in inspect.getdoc(thing).split("\n\n"):
        if paragraph.startswith(">>>"):
            paragraph = f"```pycon\n{paragraph}\n```"
        elif paragraph.startswith(("Args:", "Attributes:")):
            items = re.sub(r"\n {8}", " ", paragraph.partition("\n")[2])
            paragraph = re.sub(r"^ {4}([*\w]+):", r"- `\1`:", items, flags=re.MULTILINE)
        text.append(paragraph)
    for key, member in vars(thing).items() if inspect.isclass(thing) else ():
        if inspect.isfunction(member) and not key.startswith("_"):
            text += _entry(f"{name}.{key}", member, level + 1)
    return text


def api():
    sections = {title: {} for title in SECTIONS}
    for name, thing in documented().items():
        sections[_section(thing)][name] = thing
    index = [
        {"row": title, "names": ", ".join(f"[{n}](#{n.replace('.', '').lower()})" for n in names)}
        for title, names in sections.items()
    ]
    text = [
        "# API reference",
        "Built from the docstrings by `make docs`. Examples assume `import torch` and "
        "`import gradtx as gx`. optax's type aliases and second names, such as `multi_transform`, "
        "exist too.",
        table(index),
    ]
    for title, names in sections.items():
        text += [f"## {title}", *(line for entry in names.items() for line in _entry(*entry, 3))]
    return "\n\n".join(text) + "\n"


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
    (simulated,) = record("simulated")["rows"]
    layout = simulated.pop("row")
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
        "simulated": table([{"row": key, layout: value} for key, value in simulated.items()]),
        "small": table([row for row in small if "speed-up" in row]),
        "operations": table([row for row in small if "speed-up" not in row]),
        "costs": _listed(costs),
        "storage": table(_storage()),
        **{name: table(record(name)["rows"]) for name in PLAIN_TABLES},
    }


def pages():
    """What each generated or partly generated page should hold."""
    tables, result = figures(), {ROOT / "docs" / "api.md": api()}
    for name in (
        "README.md",
        *(f"docs/{x}.md" for x in ("benchmarks", "ranks", "backward", "storage")),
    ):
        result[ROOT / name] = re.sub(
            r"<!-- (\w+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{tables[match[1]]}\n<!-- end -->",
            (ROOT / name).read_text(),
            flags=re.DOTALL,
        )
    return result


def chart(path):
    import matplotlib.pyplot as plt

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
    axes.spines[["top", "right"]].set_visible(False)
    with plt.rc_context({"svg.hashsalt": "gradtx", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
    chart(ROOT / "docs" / "step.svg")
