"""IMPALA and APPO. Read in this order: `sampler`, `batches`, `losses`, `learner`, `loop`.

Only `workers` and `trainable` import Ray. Shapes: T steps, B environments, N = T * B.
"""
