"""Implements the bundled IMPALA and APPO trainer.

Read in this order: `sampling.sampler`, `sampling.batches`, `learning.losses`,
`learning.learner`, `feed`, `loop`.

Shapes: T steps, B sequences, N = T * B. A sequence is one agent in one environment.
"""
