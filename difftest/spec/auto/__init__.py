"""The suite `auto`: cases chosen for what one kernel supports."""

AUTO = "auto"
DESCRIPTION = "Every three-way combination of what your kernel takes"
