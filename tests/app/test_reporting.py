import html.parser
import json
import xml.etree.ElementTree

import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import callboard
from callboard import InputError, charts, cli, histories


def made_up(folder, returns, status="finished", **settings):
    """A run with a line every ten steps."""
    folder.mkdir(parents=True)
    settings = {"algorithm": "ppo", "env": "Made-v0", "steps": 10 * len(returns)} | settings
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
    lines = [
        {"steps": 10 * n, "updates": n, "seconds": n, "episode_return": value, "value_loss": 1 / n}
        for n, value in enumerate(returns, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    if status:
        (folder / "summary.json").write_text(json.dumps({"status": status}))
    return folder


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.text, self.links = set(), [], []
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text.append(data.strip())


def test_seeds_are_grouped_and_only_the_settings_that_differ_are_shown(here):
    for seed, last in enumerate((10, 20, 30)):
        made_up(here / f"runs/slow{seed}", [0, last], seed=seed, gamma=0.9, epochs=4, compile=bool(seed))
    made_up(here / "runs/fast", [0, 50], "interrupted", gamma=0.5, epochs=4)
    made_up(here / "runs/other", [], None, algorithm="ddqn", tau=1)
    rows = [
        group.row() for group in histories.grouped(map(histories.read, histories.find(["runs", "runs/fast"])))
    ]
    assert [(row["configuration"], row["final return"], row["runs"]) for row in rows] == [
        ("ppo gamma=0.5", "50.0", "1 interrupted"),
        ("ppo gamma=0.9", "20.0 ± 10.0", "3 finished"),
        ("ddqn", "none", "1 dead"),
    ]
    assert cli.main(["report", "runs"]) == 0
    page = Page(here / "report.html")
    assert {"20.0 ± 10.0", "value loss", "seconds", "learner: share of the time at work"} <= set(page.text)
    assert all(link.startswith("#") for link in page.links)


def test_a_band_keeps_a_finished_run_s_last_value_and_ends_any_other(here):
    made = {"a": ([1, 2, 3], "finished"), "b": ([5, 6], "interrupted"), "c": ([7, 8], "finished")}
    runs = [histories.read(made_up(here / name, *each)) for name, each in made.items()]
    places, values = charts.band(runs, "steps", histories.score)
    np.testing.assert_array_equal([places, *values], [[10, 20, 30], [1, 2, 3], [5, 6, np.nan], [7, 8, 8]])


def test_names_stay_text_in_every_format(here):
    name = "<img src=x onerror=alert(1)> $\\frac$ & 走"
    run = made_up(here / name, [1], env=f"{name}\x01", wrappers=["<script>"])
    made_up(here / "other", [2, 3], env=f"{name}\x01", wrappers=[])
    page = Page(callboard.report(here))
    assert not page.tags & {"img", "script"} and f"{run} (finished)" in page.text
    assert f"{name}?" in xml.etree.ElementTree.parse(callboard.report(run, out="a.SVG")).getroot().itertext()
    assert callboard.report(run, out="a.png").read_bytes().startswith(b"\x89PNG")


@given(st.lists(st.integers(0, 300), max_size=40), st.integers(1, 40), st.booleans())
def test_a_sample_is_bounded_in_order_and_has_both_ends(tmp_path_factory, widths, repeats, is_cut):
    lines = [{"steps": n, "x" * width: 1} for n, width in enumerate(widths * repeats)]
    file = tmp_path_factory.getbasetemp() / "metrics.jsonl"
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines) + '{"steps' * is_cut)
    found = histories.sample(file)
    steps = [int(line["steps"]) for line in found]
    assert found == [lines[n] for n in sorted(set(steps))] and len(found) <= histories.POINTS
    assert (found[:1], found[-1:]) == (lines[:1], lines[-1:])
    assert len(found) >= min(len(lines), histories.POINTS) / 2


def test_bad_input_is_named_and_an_earlier_report_stays(here):
    (here / "report.html").write_text("earlier")
    (made_up(here / "broken", [1, 2]) / "metrics.jsonl").write_text('[1]\n{"steps": 1}\n')
    for folder, out, cause in (
        ("nowhere", "report.html", "no run in nowhere"),
        ("broken", "report.html", "records in broken are damaged"),
        ("broken", "report.pdf", "must end in"),
    ):
        with pytest.raises(InputError, match=cause):
            callboard.report(folder, out=out)
    assert (here / "report.html").read_text() == "earlier"


def test_tensorboard_reads_one_clean_series_after_a_run_went_back(train, here):
    run = train(tensorboard=True)
    callboard.resume(run.folder, steps=512, actors=0, tensorboard=True)
    max((run.folder / "checkpoints").glob("*.checkpoint")).unlink()
    callboard.resume(run.folder, steps=768, actors=0, tensorboard=True)
    lines = list(map(json.loads, (run.folder / "metrics.jsonl").read_text().splitlines()))
    reader = EventAccumulator(str(run.folder / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    for tag in ("run/updates", "learner/value_loss"):
        events, key = reader.Tensors(tag), tag.partition("/")[2]
        assert [each.step for each in events] == [line["steps"] for line in lines]
        assert [each.tensor_proto.float_val[0] for each in events] == pytest.approx(
            [each[key] for each in lines]
        )
    assert (
        reader.SummaryMetadata("learner/value_loss").summary_description
        == callboard.PPO.metrics["value_loss"]
    )
    assert "1 finished" in Page(callboard.report(run.folder)).text
