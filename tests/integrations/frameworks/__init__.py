"""The agent frameworks, each with its real loop and its own scripted model."""
