from amqpmgr.cli import main

main()
