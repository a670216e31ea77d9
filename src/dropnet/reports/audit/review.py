"""Builds the audit's review page, which holds the whole label table so that it can save it."""

from rich.progress import Progress

from dropnet.arrays import Indices
from dropnet.data import LabelledCrops
from dropnet.files import sha256
from dropnet.reports.audit.corrected_table import Table
from dropnet.reports.audit.estimates import disputed, noise_summary, suspects, too_early
from dropnet.reports.offline_page import render_page
from dropnet.reports.review import MOST_THUMBNAILS, csv_line, page_data
from dropnet.runs.run_folder import ScoredLabels

MOST_CROPS = 500_000
MOST_LABELS = 20_000_000


def past_the_limits(scored: ScoredLabels, shown: Indices) -> str:
    """Says why the page would be too large for a browser. Empty if it would not."""
    crops, labels = len(scored.labels), scored.labels.size
    if crops > MOST_CROPS or labels > MOST_LABELS:
        return (
            f"The run has {crops:,} crops and {labels:,} labels, and a review page holds at most "
            f"{MOST_CROPS:,} and {MOST_LABELS:,}. Correct your table from the list of suspects."
        )
    if (thumbnails := len(set(shown[:, 0].tolist()))) > MOST_THUMBNAILS:
        return (
            f"The review page would show {thumbnails:,} crops, and it holds at most "
            f"{MOST_THUMBNAILS:,}. Use --limit {MOST_THUMBNAILS}."
        )
    return ""


def review_page(
    name: str,
    crops: LabelledCrops,
    scored: ScoredLabels,
    table: Table,
    shown: Indices,
    progress: Progress,
) -> bytes:
    """Renders the page. shown: [S, 2], the rows and columns of the labels to review."""
    likely, early = suspects(scored), too_early(scored)
    cards = [
        {
            "row": row,
            "column": column,
            "proposed": 1 - int(scored.labels[row, column]),
            "probability": round(float(scored.doubts[row, column]), 2),
            "likely": bool(likely[row, column]) or (None if early else False),  # None: open
        }
        for row, column in shown.tolist()
    ]
    pictured = {row: crops.paths[row] for row in sorted(set(shown[:, 0].tolist()))}
    review = page_data(_fingerprint(crops), crops.vocabulary, cards, pictured, progress)
    review["table"] = {"lines": [*map(csv_line, table.rows)], "crops": table.crops}
    return render_page(
        "reports/audit/review.html",
        name=name,
        review=review,
        total=int(disputed(scored).sum()),
        likely=int(likely.sum()),
        too_early=noise_summary(scored) if early else "",
    )


def _fingerprint(crops: LabelledCrops) -> str:
    """Identifies the labels, so that stored decisions outlast a move of the data but no edit."""
    names = ascii([crops.vocabulary, crops.identities, [path.name for path in crops.paths]])
    return sha256(names.encode() + crops.labels.tobytes())[:16]
