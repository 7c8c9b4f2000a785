"""The front end: `Array`, its NumPy-style functions, and the transforms over pytrees of them."""
