"""Training: from a config, through the compiled steps, to a run folder that answers."""
