"""cuDNN's batch norm: the calls, the graphs that run them, and their expansions."""
