"""Recording what the scheduler does, as a trace, a picture and a summary."""
