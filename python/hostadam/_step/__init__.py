"""One step: the plan that checks it, and the executors that write it."""
