"""TensorFlow's data service, on Spark."""
