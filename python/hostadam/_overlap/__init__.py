"""Hides the update behind the GPU's work. docs/overlap.md describes what users see."""
