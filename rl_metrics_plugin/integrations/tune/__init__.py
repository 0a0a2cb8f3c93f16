"""The Tune callbacks, with the parts that run in a trial and on the driver."""
