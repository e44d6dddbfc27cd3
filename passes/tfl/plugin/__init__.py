"""What LiteRT's Qualcomm plugin does with a file: the `litert` runtime."""
