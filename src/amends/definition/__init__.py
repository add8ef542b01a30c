"""What users declare, and how their functions are called."""
