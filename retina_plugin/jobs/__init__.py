"""Training and scoring from start to finish: options in, files and a result out."""
