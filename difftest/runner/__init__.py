"""Worker processes, which own torch and CUDA, and their supervisors, which import neither."""
