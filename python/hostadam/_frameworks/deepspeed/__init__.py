"""DeepSpeed: which engines hostadam steps, and how. docs/architecture.md has an overview."""
