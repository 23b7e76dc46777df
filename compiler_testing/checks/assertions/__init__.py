"""Assertions on what the compiler did: free functions, and thin methods over them."""
