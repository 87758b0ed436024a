"""Rendering the report as one HTML page, which loads no external resource and runs no script."""

from importlib import resources

import jinja2

from tempcf.reporting.content import ReportContent
from tempcf.reporting.drift_statistics import TRACKED_ITEM_COUNT

# The line of `report.html` that identifies a file as a report, which --overwrite may replace.
REPORT_MARKER = b'<meta name="generator" content="tempcf report">'


def render_report(content: ReportContent) -> bytes:
    """Return the UTF-8 page for `content`. All text but the charts' SVG is escaped."""
    source = resources.files("tempcf.reporting").joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True)
    return template.render(report=content, features=content.features, tracked_item_count=TRACKED_ITEM_COUNT).encode()
