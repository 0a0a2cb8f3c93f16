"""How often the health checks are right, on recorded runs that are sound or broken on purpose."""
