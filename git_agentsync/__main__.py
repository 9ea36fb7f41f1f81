from git_agentsync.cli.main import main

main()
