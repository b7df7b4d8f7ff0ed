"""The Plan page's form, chart and code."""
