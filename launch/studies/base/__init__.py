"""What every kind of study is built from: its folder, its trials, its target and its report."""
