from qlinear.cli import main

main()
