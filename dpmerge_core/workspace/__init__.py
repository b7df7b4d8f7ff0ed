"""One user's files, metadata and settings, on disk."""
