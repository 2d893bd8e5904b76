from mlmfast.cli import main

main()
