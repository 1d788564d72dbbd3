"""`python -m medloom`"""

from medloom.cli import main

if __name__ == "__main__":
    main()
