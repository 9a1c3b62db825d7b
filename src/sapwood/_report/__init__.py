"""One self-contained HTML page about runs."""

PAGE_NAME = "report.html"
