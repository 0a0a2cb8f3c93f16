"""Implements the bundled IMPALA and APPO trainer.

Read in this order: `sampling.sampler`, `data.queues`, `learning.losses`, `learning.learner`,
`feed`, `loop`.

Shapes: T steps, B columns, N = T * B. A column is one agent in one environment.
"""
