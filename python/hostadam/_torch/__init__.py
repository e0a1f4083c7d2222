"""What hostadam assumes of torch: layouts, tensor subclasses, and every private name."""
