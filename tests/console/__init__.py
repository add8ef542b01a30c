"""The console: over HTTP, as a command, and in a browser."""
