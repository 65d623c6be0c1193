"""Write the pages that follow from the declarations of settings and metrics: `make docs`."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from callboard import config, training
from callboard.actors.evaluation import Evaluation
from callboard.core.settings import declared
from callboard.runtime.catalogue import CATALOGUE
from callboard.search import Search

ALGORITHMS = [config.algorithm_class(name) for name in config.ALGORITHMS]
SETTINGS = """# Settings

Each setting is a flag, a TOML key and a keyword in Python: `--rollout-steps`, `rollout_steps`. A switch is
turned off as in `--no-native`. Flags beat `--config`, then comes the environment's preset, and then these
defaults. Cluster, Placement and Recovery are given afresh at each start. The rest is stored with the run.
"""
METRICS = """# Metrics

`metrics.jsonl`, callbacks, TensorBoard and [Prometheus](monitoring.md) all get these. An algorithm's own are
gauges, named `callboard_NAME` in Prometheus.
"""


def table(title, columns, rows):
    lines = [columns, ["---"] * len(columns), *rows]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def setting_row(name, field):
    default = " ".join(map(str, field.default)) if isinstance(field.default, tuple) else field.default
    choices = f" ({', '.join(get_args(field.type))})" if get_origin(field.type) is Literal else ""
    shown = "" if default is None else str(default).lower()
    return [f"`--{name.replace('_', '-')}`", shown, field.metadata["help"] + choices]


def metric_row(each):
    series = {"counter": f"`callboard_{each.name}_total`", "gauge": f"`callboard_{each.name}`", "rate": ""}
    roles = f". Roles: {', '.join(each.roles)}" * bool(each.roles)
    return [f"`{'ROLE_' * bool(each.roles)}{each.name}`", series[each.kind], each.help + roles]


def pages():
    titles = {cls: cls.__name__ for cls in training.GROUPS} | {cls: f"`{cls.name}`" for cls in ALGORITHMS}
    titles |= {Evaluation: "`eval` and `record`", Search: "`sweep`"}
    settings = SETTINGS
    for cls, title in titles.items():
        settings += table(
            title, ["flag", "default", "meaning"], [setting_row(*each) for each in declared(cls).items()]
        )
        for name, value in getattr(cls, "defaults", {}).items():
            settings += f"\nIts default `--{name}` is {value}.\n"
    metrics = METRICS + table("Every run", ["key", "in Prometheus", "meaning"], map(metric_row, CATALOGUE))
    for cls in ALGORITHMS:
        metrics += table(f"`{cls.name}`", ["key", "meaning"], [[f"`{k}`", v] for k, v in cls.metrics.items()])
    return {"settings.md": settings, "metrics.md": metrics}


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text)
