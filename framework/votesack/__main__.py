from votesack._cli import main

main()
