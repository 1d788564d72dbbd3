"""From a recipe and data to a run folder: settings, cases, resuming, the job and its report."""
