"""Where samplers, aggregators and towers run, and what happens when one fails."""
