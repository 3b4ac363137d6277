from tpuflow.cli.main import main

main()
