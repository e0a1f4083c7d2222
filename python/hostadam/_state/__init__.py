"""The optimizer state: what it consists of, where it lives, and how it is saved and loaded."""
