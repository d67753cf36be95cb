"""What is built on a trained model. Training and scoring never import it."""
