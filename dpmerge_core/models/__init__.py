"""Networks from tensors, averaging, and validation scores. Importing this imports no torch."""


class Unscorable(Exception):
    """A model cannot be run as it stands. It keeps its ε and its export."""
