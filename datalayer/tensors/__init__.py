"""The TensorFlow adapters."""
