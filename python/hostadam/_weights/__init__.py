"""Makes the users of a weight wait for its pending update."""
