"""The candidates, trials and statistics with which `compare` measures pre-training's benefit."""
