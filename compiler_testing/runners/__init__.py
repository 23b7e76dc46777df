"""What fits isolation and the checks to unittest, to pytest and to child processes."""
