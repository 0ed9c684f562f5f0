"""Speed and memory, beside PyTorch. docs/speed.md has the method and the figures."""
