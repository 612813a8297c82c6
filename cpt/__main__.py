from cpt.cli import main

main()
