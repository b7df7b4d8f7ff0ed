"""From an Evaluation to a shipped model. To follow one export, read `decision`, then `export`."""
