"""`python -m autostage.cli`, which is the same as `autostage`."""

from autostage.cli.main import main

if __name__ == "__main__":
    main()
