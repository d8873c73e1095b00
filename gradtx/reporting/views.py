"""A report as a page."""

import math

from gradtx.core.outcomes import SKIPS
from gradtx.display.numbers import number
from gradtx.display.page import Page, Table
from gradtx.reporting.facts import Facts
from gradtx.reporting.words import sentences, worst


def report_view(report: Facts) -> Page:
    skipped = report.reason in SKIPS
    verdict = (
        "applied" if report.applied else f"skipped ({report.reason})" if skipped else report.reason
    )
    scalars = {k: v for k, v in report.scalars().items() if k not in ("applied", "stuck")}
    finite = [(path, norm) for path, norm in report.leaf_norms.items() if math.isfinite(norm)]
    largest = [(path, number(norm)) for path, norm in sorted(finite, key=lambda pair: -pair[1])]
    offenders = [(o.path, f"{o.nans:,}", f"{o.infs:,}") for o in worst(report)] if skipped else []
    tables = [
        Table(list(scalars), [[number(value) for value in scalars.values()]]),
        Table(("not finite", "NaN", "inf"), offenders),
        Table(("largest finite gradients", "norm"), largest, most=5),
    ]
    tone = "bad" if report.stuck else "warn" if skipped else "good" if report.applied else "plain"
    title = f"Report: {'stuck' if report.stuck else verdict or 'no step yet'}"
    return Page(title, list(sentences(report)), tables, tone)
