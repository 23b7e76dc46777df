"""Running the same code more than once from the same start, and comparing what came out."""
