"""Recording the attention calls of a running model, for a suite to replay."""
