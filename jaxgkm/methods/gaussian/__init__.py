"""Trimmed fits of k normal densities to data: the engine of `TClust` and `MCD`."""
