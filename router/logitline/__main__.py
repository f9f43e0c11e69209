from logitline.cli import main

main()
