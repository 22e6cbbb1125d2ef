from ranklaunch.cli.main import main

main()
