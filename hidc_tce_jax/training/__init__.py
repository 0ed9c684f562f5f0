"""The compiled epoch, the loop around it, and the run folder."""
