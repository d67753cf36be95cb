"""What is measured in the images of a data set."""
