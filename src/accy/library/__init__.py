"""The families of tuned kernels, and the catalog that chooses among them."""
