from trainprobe.cli.main import main

main()
