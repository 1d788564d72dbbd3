"""The work behind `evaluate`: what is scored, subgroups, paired differences, and the files."""
