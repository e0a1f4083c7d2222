"""The optimizer classes, and the one door through which frameworks reach them."""
