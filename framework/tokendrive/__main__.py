from tokendrive.cli import main

main()
