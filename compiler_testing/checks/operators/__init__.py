"""``OperatorTestCase``: a test for each operator in torch's database."""
