"""How strong a suite is: planted faults and correct kernels, under our rule and the usual ones."""
