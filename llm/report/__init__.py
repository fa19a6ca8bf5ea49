"""One page that plots and compares runs."""
