"""Members that are scikit-learn classifiers: training them, timing them, and voting with them."""
