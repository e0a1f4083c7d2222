"""What Linux says of this machine, and this process's share of it."""
