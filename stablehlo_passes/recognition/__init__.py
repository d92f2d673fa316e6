"""The engine that finds a formula in plain arithmetic, however that is spelled."""
