"""From a graph to a plan that the scheduler can run."""
