"""Any result layout in, one shape out."""
