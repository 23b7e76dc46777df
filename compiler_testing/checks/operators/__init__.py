"""``OperatorTestCase``: a test for each operator of torch's database, or of a model."""
