"""What amends makes of the errors that real clients raise against servers on loopback."""
