from petdino_cli.main import main

main()
