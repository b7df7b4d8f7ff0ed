"""Typed metadata, lineage and checks. It opens no file and no database."""
