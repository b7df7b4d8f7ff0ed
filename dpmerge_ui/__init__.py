"""Widgets, figures, and the state that the pages share."""
