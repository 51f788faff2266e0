"""Launches the `synth` command from a checkout."""

from synth.cli import main

if __name__ == "__main__":
    main()
