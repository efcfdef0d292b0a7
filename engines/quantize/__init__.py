"""From float32 graphs to lower precisions: calibration, the CPU's and a GPU's formats, and what stays in float."""
