"""`callboard.report`: compare runs on one self-contained page, or in one picture."""

import io
import itertools
import warnings
from html import escape
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from callboard import charts, histories
from callboard.core.errors import InputError
from callboard.histories import Group
from callboard.runtime.run_folder import PathLike, replacing

MAX_ENVIRONMENTS = {".html": 200, ".svg": 40, ".png": 40}
PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Callboard report</title>
<style>
body {{ font: 14px system-ui, sans-serif; max-width: 75rem; margin: 2rem auto; padding: 0 1rem }}
table {{ border-collapse: collapse; width: 100%; margin-bottom: 2rem }}
th, td {{ text-align: left; vertical-align: top; padding: .3rem .6rem; border-bottom: 1px solid #ddd }}
td:nth-child(3), td:last-child {{ overflow-wrap: anywhere }}
svg {{ width: 100%; height: auto }}
</style>
<h1>Callboard report</h1>
<p>Returns are means over seeds, ± their standard deviation. A band is the range of the seeds.</p>
<table>{table}</table>
{charts}
</html>
"""


def report(*folders: PathLike, out: PathLike = "report.html") -> Path:
    """`folders` are runs, or hold runs. The ending of `out` says what to write: .html, .png or .svg."""
    file = Path(out).expanduser()
    if (ending := file.suffix.lower()) not in MAX_ENVIRONMENTS:
        raise InputError(f"A report's name must end in .html, .png or .svg; got {file}.")
    groups = histories.grouped(map(histories.read, histories.find(folders)))
    subjects = [list(same) for _, same in itertools.groupby(groups, lambda group: group.subject)]
    if len(subjects) > (most := MAX_ENVIRONMENTS[ending]):
        raise InputError(
            f"A {ending} report takes {most} environments; got {len(subjects)}. Name fewer runs."
        )
    content = _page(subjects) if ending == ".html" else _picture(subjects, ending[1:])
    with replacing(file) as partial:
        partial.write_bytes(content)
    return file


def _picture(subjects: list[list[Group]], kind: str) -> bytes:
    heights, content = [charts.height(groups) for groups in subjects], io.BytesIO()
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has fonts of its own.
        figure = Figure((charts.WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(subjects), squeeze=False, height_ratios=heights)
        for part, groups in zip(parts.flat, subjects, strict=True):
            charts.draw(part, groups)
        figure.savefig(content, format=kind, dpi=100)
    return content.getvalue()


def _page(subjects: list[list[Group]]) -> bytes:
    rows = ["".join(f"<th>{name}" for name in ("", *subjects[0][0].row()))]
    for groups in subjects:
        for rank, group in enumerate(groups):
            *cells, states = map(escape, group.row().values())
            names = "<br>".join(escape(f"{run.folder} ({run.state})") for run in group.runs)
            cells.append(f"<details><summary>{states}</summary>{names}</details>")
            rows.append(f'<td style="color: {charts.colour(rank)}">■<td>{"<td>".join(cells)}')
    pictures = [_picture([groups], "svg").decode() for groups in subjects]
    inline = "".join(picture[picture.index("<svg") :] for picture in pictures)
    return PAGE.format(table="".join(f"<tr>{row}\n" for row in rows), charts=inline).encode(errors="replace")
