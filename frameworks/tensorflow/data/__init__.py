"""A tf.data service: input pipelines run in one job, and another job trains on their output."""
