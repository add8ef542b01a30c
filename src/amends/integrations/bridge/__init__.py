"""What the agent frameworks' integrations have in common. Nothing here imports a framework."""
