"""One file for each kind of op. It offers its KERNELS, and RECORDERS that add an op to a program."""
