"""IMPALA and APPO. Read in this order: `sampler`, `batches`, `losses`, `learner`, `loop`.

Shapes: T steps, B environments, N = T * B.
"""
