"""The networks, action distributions and normalizers that make up a policy."""
