from dropnet.cli import main

main()
