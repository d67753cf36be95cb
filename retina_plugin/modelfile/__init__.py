"""Reading and writing `model.pth`, and fitting weights to a model."""
