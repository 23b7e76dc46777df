"""What Inductor keeps on disk: a cache folder for each scope, and a store of kernels for all."""
