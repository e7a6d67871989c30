"""What every stage uses: errors, kernels, threads, memory maps and the cache."""
