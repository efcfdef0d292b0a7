"""From sensors' readings to each model's joules. None of it keeps a clock."""
