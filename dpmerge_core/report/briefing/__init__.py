"""A briefing to send: one HTML file, in which the reader drags ε along the frontier."""
