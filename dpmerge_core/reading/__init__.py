"""Users' files in, plain values out. Nothing in them is run."""
