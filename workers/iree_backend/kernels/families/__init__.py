"""One template for each family of kernels. The vector width and the tile are its parameters."""
