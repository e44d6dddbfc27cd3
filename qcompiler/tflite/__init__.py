"""A `.tflite` file to plain records and back, with nothing lost and no xDSL."""
