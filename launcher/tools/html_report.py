"""A run's report as one page, with no script and nothing to fetch. All that comes from the run is escaped."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from html import escape

from safelaunch.text import duration, printable

from . import listing
from .run_report import RunReport, failure_text, headline_of
from .timeline import PHASES

HEAD = '<!doctype html>\n<html lang="en">\n<meta name="generator" content="safelaunch report">\n'
_TICKS = 5
_STYLE = """
:root { color-scheme: light dark; --line: #8884; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid var(--line); white-space: nowrap; }
pre { background: #8882; padding: .7rem; white-space: pre-wrap; overflow-wrap: anywhere; }
summary { cursor: pointer; overflow-wrap: anywhere; }
.chart { display: grid; grid-template-columns: fit-content(12rem) 1fr; gap: .9rem .8rem; margin: 1.2rem 0; }
.chart > b { font-weight: 500; overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.lane, .axis { position: relative; height: 1.5rem; } .lane { background: #8881; }
.lane > *, .axis > * { position: absolute; } .lane > i { height: 100%; min-width: 2px; }
.lane > .training { min-width: 0; } .lane > i:not(.training) { z-index: 1; }
.lane > a { top: -1rem; z-index: 2; transform: translateX(-50%); text-decoration: none; font-size: .8rem; }
.cause { color: #d7301f; }
.lane > u { bottom: -.35rem; height: .35rem; border-left: 2px solid currentColor; }
.axis { border-top: 1px solid var(--line); font-size: .8rem; white-space: nowrap; }
.key { display: flex; flex-wrap: wrap; gap: .2rem 1.1rem; font-size: .9rem; }
.key i { display: inline-block; width: .8rem; height: .8rem; margin-right: .35rem; }
.start-up { background: #999; } .training { background: #009e73; } .redone { background: #f0e442; }
.detection { background: #d55e00; } .rescue { background: #0072b2; } .restart { background: #cc79a7; }
"""


def _text(value: object) -> str:
    return escape(printable(str(value)))


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False)
    ]
    return '<div class="scroll"><table>\n' + "\n".join(lines) + "\n</table></div>"


def _timeline(report: RunReport) -> Iterator[str]:
    spans = [span for attempt in report.attempts for span in attempt.spans]
    if not spans:
        yield "<p>No attempt has started.</p>"
        return
    start = min(span.start for span in spans)
    length = max(span.end for span in spans) - start

    def left(at: float) -> str:
        return f"left:{min(100.0, 100 * (at - start) / length):.3f}%"

    yield '<div class="key">' + "".join(f'<span><i class="{phase}"></i>{phase}</span>' for phase in PHASES)
    yield '<span><span class="cause">▼</span> root cause</span><span>╵ checkpoint</span></div><div class="chart">'
    for host in dict.fromkeys(host for attempt in report.attempts for host in attempt.hosts):
        yield f'<b title="{_text(host)}">{_text(host)}</b><div class="lane">'
        for attempt in (attempt for attempt in report.attempts if host in attempt.hosts):
            root = attempt.root_cause if attempt.root_cause and attempt.root_cause.host == host else None
            for number, span in enumerate(attempt.spans):
                if root is not None and root.kind == "node_lost" and number and span.phase in ("rescue", "restart"):
                    break
                title = f"attempt {attempt.attempt}: {span.phase}, {duration(span.end - span.start)}"
                width = f"width:{100 * (span.end - span.start) / length:.3f}%"
                yield f'<i class="{span.phase}" style="{left(span.start)};{width}" title="{title}"></i>'
            for at, step in attempt.saves if host == attempt.hosts[0] else ():
                yield f'<u style="{left(at)}" title="checkpoint of step {_text(step)}"></u>'
            if root is not None and attempt.spans:
                at = next((s.start for s in attempt.spans if s.phase in ("detection", "rescue")), attempt.spans[-1].end)
                link = f'href="#attempt-{attempt.attempt}" title="{_text(root.message)}"'
                yield f'<a class="cause" {link} style="{left(at)}">▼</a>'
        yield "</div>"
    yield '<b></b><div class="axis">'
    for tick in range(_TICKS):
        share = tick / (_TICKS - 1)
        yield f'<span style="left:{share:.0%};transform:translateX(-{share:.0%})">{duration(share * length)}</span>'
    yield f"</div></div><p>From {datetime.fromtimestamp(start, timezone.utc):%Y-%m-%d %H:%M:%S} UTC.</p>"


def _failures(report: RunReport) -> Iterator[str]:
    failed = [(attempt, attempt.root_cause) for attempt in report.attempts if attempt.root_cause is not None]
    for attempt, root in failed:
        summary = f"attempt {attempt.attempt}, {headline_of(root)}"
        yield f"<details{' open' if attempt is failed[-1][0] else ''}><summary>{_text(summary)}</summary>"
        yield f'<pre id="attempt-{attempt.attempt}">{_text(failure_text(attempt))}</pre></details>'
    if not failed:
        yield "<p>None.</p>"


def as_html(report: RunReport) -> str:
    parts = [
        f'{HEAD}<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        f"<title>safelaunch: {_text(report.run_dir)}</title><style>{_STYLE}</style>",
        f"<h1>{_text(report.run_dir)}</h1><p>{_text(report.headline)}</p>",
        *("<h2>Timeline</h2>", *_timeline(report)),
        *("<h2>Where the time went</h2>", _table(report.time_rows())),
        *("<h2>Attempts</h2>", _table(report.attempt_rows())),
        *("<h2>Root causes</h2>", *_failures(report)),
        *(["<h2>Sick nodes</h2>"] if report.sick_nodes else []),
        *(f"<pre>{_text(node)}</pre>" for node in report.sick_nodes),
        *(
            "<h2>Checkpoints</h2>",
            _table(listing.table_rows(report.checkpoints)) if report.checkpoints else "<p>None.</p>",
        ),
    ]
    return "\n".join(parts) + "\n</html>\n"
