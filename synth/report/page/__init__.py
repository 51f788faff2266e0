"""The HTML report: one file, with no script and no network use."""
