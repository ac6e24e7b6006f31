from keyfold.cli.app import main

main()
