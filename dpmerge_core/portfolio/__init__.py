"""Users' files in, a checked Portfolio out. Imports torch only to open a checkpoint."""
