"""The order of submission: for memory, turns and limits, and giving way where it would hang."""
