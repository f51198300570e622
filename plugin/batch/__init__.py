"""Jobs on files: their description, their open inputs and their output."""
