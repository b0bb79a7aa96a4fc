from fedspan.cli.main import main

main()
