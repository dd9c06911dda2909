"""Running graphs and tasks: the interpreter, the planner, the scheduler and the engine."""
