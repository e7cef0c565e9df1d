from votesack.cli import main

main()
