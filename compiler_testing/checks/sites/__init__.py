"""Finding where a comparison with eager has gone wrong: the stage, the operator, its module and its line."""
