"""DeepSpeed: which engines hostadam steps, and how it steps them in one pass."""
