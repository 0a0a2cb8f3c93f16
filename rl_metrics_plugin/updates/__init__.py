"""What runs inside a learner, on each update: diagnostics, rules and the writing of dumps."""
