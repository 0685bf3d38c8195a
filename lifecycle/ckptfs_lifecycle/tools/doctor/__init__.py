"""`ckptfs doctor`: checking this machine and its remotes."""
