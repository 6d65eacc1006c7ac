"""What readers, models and methods must agree on about a graph, ratings or text."""
