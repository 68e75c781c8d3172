"""What users call, one file for each op. `gsl_kernels` exports them all."""
