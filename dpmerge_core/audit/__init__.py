"""Attacks that are really run. They give lower bounds, to set beside the upper ones."""
