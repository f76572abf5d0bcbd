"""What goes back: a recorded response, a replay or a refusal."""
