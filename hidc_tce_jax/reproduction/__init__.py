"""Both papers' tables and figures: the runs they need, their result files, and their drawing."""
