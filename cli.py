"""Launches the `synth` command. Install the package first: `pip install -e .`"""

from synth.cli import main

if __name__ == "__main__":
    main()
