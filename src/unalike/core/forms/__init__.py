"""What readers, models and methods must agree on about text, ratings, graphs and the like."""
