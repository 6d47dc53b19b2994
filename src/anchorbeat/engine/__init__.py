"""Beat's decisions: the loop that beat, the one-shot tick and the test kit all run."""
