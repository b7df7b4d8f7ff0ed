"""Examples on public data, for the first screen and the Learn page."""
