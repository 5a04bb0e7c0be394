"""Numerical tools that know nothing of clustering."""
