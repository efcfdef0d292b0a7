"""LeRobot's datasets, versions 2 and 3, read without LeRobot or PyTorch."""
