"""Many runs, one answer. kinds.py lists the kinds of study, each of which has a folder; base/ is what they share."""
