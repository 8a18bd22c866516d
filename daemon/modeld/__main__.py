from modeld.cli import main

main()
