"""Runs samplers, aggregators and towers (learner replicas), and handles their failures."""
