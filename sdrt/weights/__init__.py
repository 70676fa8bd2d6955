"""Reading and writing model files. Tensors are mapped, and read only when a device asks for them."""
