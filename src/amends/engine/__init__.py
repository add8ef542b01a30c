"""The procedures, as generators that yield requests for a driver to serve."""
