"""Takes gradients off their device during backward, and sums them on the host."""
