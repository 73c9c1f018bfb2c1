"""python -m genexport"""

from genexport.cli import main

main()
