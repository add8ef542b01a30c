"""Tests of the MCP extension and proxy."""
