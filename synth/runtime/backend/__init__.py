"""The process group behind `init_process_group("synth")`."""

NAME = "synth"
