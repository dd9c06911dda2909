"""What the nodes that tuning adds do at run time."""
