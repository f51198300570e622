"""Run jobs on a render farm: templates for its scheduler, and the steps that they run."""
