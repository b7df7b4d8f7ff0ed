"""The draw, the export, its certificate, and checking one."""
