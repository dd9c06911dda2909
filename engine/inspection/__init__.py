"""What a profile recorded, as a trace, a picture and a summary."""
