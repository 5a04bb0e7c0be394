"""Influence functions, and checking formulas for them."""
