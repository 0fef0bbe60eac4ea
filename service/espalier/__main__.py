from espalier.cli.main import main

main()
