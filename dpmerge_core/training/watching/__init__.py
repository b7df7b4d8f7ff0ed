"""How `watch` measures a training loop. Importing any of it imports torch and Opacus."""
