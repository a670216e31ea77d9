"""The page that a run leaves about itself."""

from dropnet.train.report.page import REPORT_FILE, write_report

__all__ = ["REPORT_FILE", "write_report"]
