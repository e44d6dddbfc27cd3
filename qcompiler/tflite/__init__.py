"""A `.tflite` file as plain records, and those records as the `tfl` dialect."""
