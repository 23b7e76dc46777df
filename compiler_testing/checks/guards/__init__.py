"""Choosing which of Dynamo's guards are kept, and checking that the choice is safe."""
