"""What a user can rely on, tested through the public API alone."""
