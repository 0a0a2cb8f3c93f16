"""Tune callbacks, the RLlib hook and `attach`. They only wire up the packages below."""
