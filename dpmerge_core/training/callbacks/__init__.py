"""`watch` for trainers that own the loop. Each module imports its trainer's library."""
